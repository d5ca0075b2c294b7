-- Moves a session on to its next call, and closes it.
-- needs: calls/lib/ending calls/lib/queueing

-- In a session's list, this entry closes the session when it gets to the front.
local CLOSING = ''

-- Takes a session from the worker that hosts it.
local function unhost(id)
  local session = read_hash(key.session .. id, {'lease', 'opening', 'used', 'owner', 'user'})
  if session.lease then
    redis.call('SREM', key.hosted .. session.lease, id)
    local owners = key.agent_sessions .. (session.owner or '')
    redis.call('SREM', owners, id)
    if session.user then
      redis.call('SREM', owners .. '\t', id)
      redis.call('SREM', owners .. '\t' .. session.user, id)
    end
    redis.call('HDEL', key.session .. id, 'lease', 'opening', 'since', 'owner', 'user')
  end
  return session
end

local function close_session(id)
  local session = unhost(id)
  if session.lease then
    tell_worker(session.lease, 'session', session.opening)
  end
  redis.call('DEL', key.session .. id)
end

local session_failures_left = 100

-- Moves a session on: puts its first open call in a lane or, if the session is lost, fails the calls that no worker
-- holds. Those that don't fit in this run are left to the sweep.
local function advance(session)
  local order = key.session_calls .. session
  while true do
    local id = mending('LINDEX', order, '0')
    local call = id and id ~= CLOSING and load(id)
    if not id then
      return
    elseif id == CLOSING then
      close_session(session)
    elseif call and OPEN[call.state] then
      local loss = not call.lease and session_loss(call)
      if not loss then
        if call.state == 'queued' and not call.lease and not call.delayed_until then
          place(call)
          save(call)
        end
        return
      elseif session_failures_left == 0 then
        return set_member(key.open, id, '0')
      end
      session_failures_left = session_failures_left - 1
      end_call(call, {state = 'failed', code = 'session_lost', message = loss})
    end
    redis.call('LPOP', order)
  end
end
