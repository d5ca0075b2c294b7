-- needs: queue
-- A session passes from one call to the next, and closes after the last if it was asked to.

local function close_session(id)
  local session = read_hash(key.session .. id, {'lease', 'opening'})
  if session.lease then
    redis.call('SREM', key.hosted .. session.lease, id)
    tell_worker(session.lease, 'session', session.opening)
  end
  redis.call('DEL', key.session .. id)
end

local function leave_session(call)
  local order = key.session_calls .. call.session
  local was_first = redis.call('LINDEX', order, 0) == call.id
  redis.call('LREM', order, 1, call.id)
  local following = was_first and redis.call('LINDEX', order, 0)
  if following then
    enqueue(load(following), 'LPUSH')
  elseif was_first and redis.call('HEXISTS', key.session .. call.session, 'closing') == 1 then
    close_session(call.session)
  end
end

-- Why this call can't have the state that its session had, if it can't.
local function session_loss(call)
  local cause = call.session and redis.call('HGET', key.session .. call.session, 'lost')
  return cause and "The session's state on server '" .. call.server .. "' is gone: " .. cause
    .. '. Start a new session, or close this one to use its name again.'
end
