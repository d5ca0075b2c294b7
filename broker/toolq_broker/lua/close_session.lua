-- needs: turns
-- A caller is done with its session. The calls that were accepted run first. Replies 0 if there was none.

local function run(request)
  local name = key.session .. request.id
  if redis.call('EXISTS', key.session_calls .. request.id) == 1 then
    redis.call('HSET', name, 'closing', 1)
    return 1
  end
  local existed = redis.call('EXISTS', name)
  close_session(request.id)
  return existed
end
