-- A 2025 client's session. Opens it if `terms` are given, changes one field if asked, and keeps it alive.
-- Replies with its terms, its log level and the field; or with nothing if it has ended.
-- `take` removes a field. If it isn't there yet, then setting it within moments replies 'taken' instead.

local A_DAY, MOST_SESSIONS, MOST_FIELDS = 86400000, 100000, 20000
local TAKEN_EARLY_MS = 10000

local function run(request)
  local name = key.client_session .. request.id
  if request.terms then
    redis.call('ZREMRANGEBYSCORE', key.client_sessions, '-inf', now)
    if redis.call('ZCARD', key.client_sessions) >= MOST_SESSIONS then
      -- The one that has been idle longest makes room, and its client will initialize again.
      redis.call('DEL', key.client_session .. redis.call('ZPOPMIN', key.client_sessions)[1])
    end
    redis.call('HSET', name, 'terms', request.terms)
  end
  local session = redis.call('HMGET', name, 'terms', 'level', request.field or 'level')
  if not session[1] then
    return
  elseif request.close then
    redis.call('DEL', name)
    redis.call('ZREM', key.client_sessions, request.id)
  elseif request.take and not session[3] then
    redis.call('SET', name .. ' ' .. request.field, 1, 'PX', TAKEN_EARLY_MS)
  elseif request.take or request.value == '' then
    redis.call('HDEL', name, request.field)
  elseif request.value and redis.call('DEL', name .. ' ' .. request.field) == 1 then
    return 'taken'
  elseif request.value and redis.call('HLEN', name) < MOST_FIELDS then
    redis.call('HSET', name, request.field, request.value)
  elseif redis.call('PTTL', name) < A_DAY - 60000 then
    redis.call('PEXPIRE', name, A_DAY)
    redis.call('ZADD', key.client_sessions, now + A_DAY, request.id)
    redis.call('PEXPIRE', key.client_sessions, A_DAY)
  end
  return session
end
