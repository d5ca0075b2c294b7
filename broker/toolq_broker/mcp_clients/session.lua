-- Opens, reads, changes or closes the session of an MCP client of a 2025 revision.
-- Given: id, and at most one of: terms, agent and user? (open it); close; field and value (set it, or delete it if the
--   value is ''); field and take, a reason (delete it, or if it isn't set yet, refuse to set it once within
--   TAKEN_EARLY_MS).
-- Changes: as asked. Opening or reading keeps the session for about another day.
-- Replies: {terms, log level, the field's earlier value, agent, user}; nil if there is no such session; 'full' if the
--   value doesn't fit; or the reason of a take that came before it.
-- needs: storage/lib/measuring

local A_DAY, SESSIONS_PER_AGENT, SESSIONS_PER_USER = 86400000, 10000, 200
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

-- The sorted sets that list a session: its agent's, and its user's if it has one.
local function lists_of(agent, user)
  return {key.mcp_sessions .. agent, user and key.mcp_sessions .. agent .. '\t' .. user or nil}
end

local function delete(id)
  local name = key.mcp_session .. id
  local opener = redis.call('HMGET', name, 'agent', 'user')
  for _, list in ipairs(opener[1] and lists_of(opener[1], opener[2]) or {}) do
    redis.call('ZREM', list, id)
    remeasure(list, true)
  end
  redis.call('UNLINK', name)
  remeasure(name)
end

local function make_room(list, most)
  -- Each new session clears a few expired ones, since clearing thousands at once would hold Redis up.
  local expired = math.min(redis.call('ZCOUNT', list, '-inf', now), 50)
  if expired > 0 then
    redis.call('ZREMRANGEBYRANK', list, 0, expired - 1)
  end
  if redis.call('ZCARD', list) >= most then
    delete(redis.call('ZPOPMIN', list)[1])  -- the longest idle. Its client will initialize again
  end
end

local function run(request)
  local name = key.mcp_session .. request.id
  if request.terms then
    local lists = lists_of(request.agent, request.user)
    -- The user's list comes first, so that a user who opens any number pushes out only their own.
    if request.user then
      make_room(lists[2], SESSIONS_PER_USER)
    end
    make_room(lists[1], SESSIONS_PER_AGENT)
    redis.call('HSET', name, 'terms', request.terms, 'agent', request.agent)
    set_or_delete(name, 'user', request.user)
  end
  local session = redis.call('HMGET', name, 'terms', 'level', request.field or 'level', 'agent', 'user')
  if not session[1] then
    return
  end
  if request.close then
    delete(request.id)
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
    remeasure(name, true)
    for _, list in ipairs(lists_of(session[4], session[5])) do
      redis.call('ZADD', list, now + A_DAY, request.id)
      redis.call('PEXPIRE', list, A_DAY)
      remeasure(list, true)
    end
  end
  return session
end
