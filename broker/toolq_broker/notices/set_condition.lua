-- Notes that a lasting condition has begun, changed or ended.
-- Given: registry, name, value? (without it, the condition is over), event?.
-- Changes: the condition. If it differs from what was noted, the event goes to the events and to the notices.
-- Replies: nil.
-- needs: storage/lib/logs storage/lib/measuring

local function run(request)
  local noted = mending('HGET', key.conditions, request.name) or nil
  if redis.call('GET', key.registry) ~= request.registry or noted == request.value then
    return
  end
  set_or_delete(key.conditions, request.name, request.value)
  remeasure(key.conditions)
  if request.event then
    emit(request.event)
    notify(request.event)
  end
end
