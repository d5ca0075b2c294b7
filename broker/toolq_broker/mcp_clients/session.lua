-- Opens, reads, changes or closes the session of an MCP client of a 2025 revision.
-- Given: id, and at most one of: terms and agent (open it); close; field and value (set it, or delete it if the value
--   is ''); field and take, a reason (delete it, or if it isn't set yet, refuse to set it once within TAKEN_EARLY_MS).
-- Changes: as asked. Opening or reading keeps the session for about another day.
-- Replies: {terms, log level, the field's earlier value, agent}; nil if there is no such session; 'full' if the value
--   doesn't fit; or the reason of a take that came before it.
-- needs: storage/lib/measuring

local A_DAY, SESSIONS_PER_AGENT = 86400000, 10000
local MOST_BYTES, FIELD_BYTES = 65536, 16
local TAKEN_EARLY_MS = 10000

local function set_field(name, field, value, old)
  local change = (value and FIELD_BYTES + #field + #value or 0) - (old and FIELD_BYTES + #field + #old or 0)
  if change > 0 and (redis.call('HGET', name, 'bytes') or 0) + change > MOST_BYTES then
    return 'full'
  end
  set_or_delete(name, field, value)
  redis.call('HINCRBY', name, 'bytes', digits[change])
  remeasure(name, true)
end

local function run(request)
  local name = key.mcp_session .. request.id
  if request.terms then
    local sessions = key.mcp_sessions .. request.agent
    -- Each new session clears a few expired ones, since clearing thousands at once would hold Redis up.
    local expired = math.min(redis.call('ZCOUNT', sessions, '-inf', now), 50)
    if expired > 0 then
      redis.call('ZREMRANGEBYRANK', sessions, 0, expired - 1)
    end
    if redis.call('ZCARD', sessions) >= SESSIONS_PER_AGENT then
      -- Evict the agent's longest idle session. Its client will initialize again.
      local idlest = key.mcp_session .. redis.call('ZPOPMIN', sessions)[1]
      redis.call('UNLINK', idlest)
      remeasure(idlest)
    end
    redis.call('HSET', name, 'terms', request.terms, 'agent', request.agent)
  end
  local session = redis.call('HMGET', name, 'terms', 'level', request.field or 'level', 'agent')
  if not session[1] then
    return
  end
  local sessions = key.mcp_sessions .. session[4]
  if request.close then
    redis.call('UNLINK', name)
    redis.call('ZREM', sessions, request.id)
    remeasure(name)
    remeasure(sessions, true)
  elseif request.take and not session[3] then
    redis.call('SET', name .. ' ' .. request.field, request.take, 'PX', TAKEN_EARLY_MS)
    remeasure(name .. ' ' .. request.field, true)
  elseif request.take or request.value == '' then
    set_field(name, request.field, nil, session[3])
  elseif request.value then
    local reason = redis.call('GET', name .. ' ' .. request.field)
    if reason then
      redis.call('DEL', name .. ' ' .. request.field)
      return reason
    end
    return set_field(name, request.field, request.value, session[3]) or session
  elseif redis.call('PTTL', name) < A_DAY - 60000 then
    redis.call('PEXPIRE', name, A_DAY)
    redis.call('ZADD', sessions, now + A_DAY, request.id)
    redis.call('PEXPIRE', sessions, A_DAY)
    remeasure(name, true)
    remeasure(sessions, true)
  end
  return session
end
