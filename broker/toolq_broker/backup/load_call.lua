-- Stores a call from a backup, and decides what becomes of an open one.
-- Given: token, id, call (its fields; a Celery message's have no state), its payloads and outcome? by their names,
--   taken_at, was_stopped?, closes_session?; and ended, or else is_repeatable?, fingerprint? and refusal?.
-- Changes: writes the record unless the id has one. Retains an ended call; and queues an open one, or ends it.
-- Replies: for a call that was open, 'open', 'interrupted' or 'refused'; otherwise nil.
-- needs: backup/lib/restoring calls/lib/admit delivery/lib/abandon delivery/lib/session_end

local CAUSE = 'the fleet was restored from a backup in which the call was still open'

local function store_final(call, request)
  call.outcome_bytes = request.outcome and store(key.outcome .. call.id, request.outcome) or 0
  local packed = save(call)
  if call.is_unsent then
    set_member(key.outbox, call.id, digits[now])
  else
    retire(call, #packed, request.ended)
  end
  if call.state == 'interrupted' and not call.same_as and not call.retried_as and not call.dismissed_by then
    set_member(key.interrupted, call.id, digits[call.finished])
  end
end

-- Does what celery/adopt would, but for the limits. Returns an error's code and message if the message is refused.
local function check_message(call, request)
  if request.refusal then
    return unpack(request.refusal)
  elseif is_revoked(call.id) then
    return 'cancelled', 'The call was cancelled.'
  elseif (call.eta or 0) > now then
    call.state = 'scheduled'
  end
  -- The key is its own if the old fleet adopted the message while the backup was taken.
  if call.key and (read_key(call.key) or call.id) ~= call.id then
    local holder, code, message = key_holder(call, request)
    call.key, call.same_as = nil, code ~= 'key_conflict' and holder or nil
    call.attempt = call.same_as and 1 or 0
    return code, message
  end
end

-- The time since the backup doesn't count against a call, unless its caller set the deadline.
local function renew_deadline(call, request)
  if call.state == 'held' then
    set_deadline(call, call.deadline + math.max(0, now - request.taken_at))
  elseif not call.is_firm or call.state == 'running' then
    set_deadline(call, math.max(now, call.eta or 0) + (call.wait or 0))
  end
end

local function reopen(call, request)
  local may_have_run = call.state == 'running' or not request.was_stopped and not call.same_as
  if may_have_run and not request.is_repeatable then
    if call.session and not session_loss(call) then
      mark_as_lost(call.session, call.server, SESSION_CAUSE, now)
    end
    call.state, call.attempt = 'running', math.max(1, call.attempt)
  end
  if call.state == 'running' then
    call.repeatable = request.is_repeatable
    abandon(call, CAUSE)
  elseif call.state == 'scheduled' or call.same_as then
    save(call)
  elseif call.session then
    redis.call('RPUSH', key.session_calls .. call.session, call.id)
    save(call)
    advance(call.session)
  elseif call.state == 'queued' then
    enqueue(call)
  else
    save(call)
  end
  if call.state == 'held' then
    set_member(key.held, call.id, digits[call.created])
  end
end

local function store_open(call, request)
  local code, message
  if not request.call.state then
    code, message = check_message(call, request)
  end
  if code then
    call.key = nil
    end_call(call, {state = code == 'cancelled' and code or 'failed', code = code, message = message})
    return 'refused'
  elseif call.key then
    if (read_key(call.key) or call.id) ~= call.id then
      call.key = second_key(call.key, request.fingerprint)
    end
    write_key(call.key, key_value(request.fingerprint, call.id, call.server))
  end
  renew_deadline(call, request)
  reopen(call, request)
  return call.state == 'interrupted' and 'interrupted' or OPEN[call.state] and 'open' or 'refused'
end

local function run(request)
  if packed_record(request.id) then
    return
  end
  local call, verdict = make_call(request.id, request.call), nil
  attach_payloads(call, request)
  if request.approved then
    attach(call, 'approved', request.approved)
  end
  if request.late_result then
    attach(call, 'late_result', request.late_result, true)
  end
  if request.ended then
    store_final(call, request)
  else
    verdict = store_open(call, request)
  end
  if request.closes_session and call.session then
    redis.call('RPUSH', key.session_calls .. call.session, CLOSING)
    advance(call.session)
  end
  return verdict
end
