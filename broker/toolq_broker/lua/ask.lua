-- needs: record
-- A running call's server has a question for its caller. While one is open, the call is input_required.

local function run(request)
  local call = load(request.id)
  if is_holder(call, request) and call.state == 'running'
    and redis.call('HEXISTS', key.answers .. call.id, request.name) == 0 then
    redis.call('HSET', key.questions .. call.id, request.name, request.question)
    store(call, 'asking', redis.call('HLEN', key.questions .. call.id))
    tell_waiters(call, '!{"type":"question"}')
  end
end
