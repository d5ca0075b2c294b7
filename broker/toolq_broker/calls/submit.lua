-- Accepts or refuses a client's call.
-- Given: id, call (the caller's fields of its record), arguments, context?, max_queued, fingerprint? (with a key or a
--   retry), is_prepaid? (don't charge the rates), by? (who retries), resent_after_ms?, earlier_ms? (how much
--   earlier it was sent to another gateway). With code, the client has refused the call and only reports that.
--   A step has step, with the fields of `AsStep` in submit.py.
-- Changes: writes the record, queues the call or hands it over, and marks `retry_of` as retried. Audits a refusal.
-- Replies: 'accepted'; {'existing', the earlier call with this id, key or retry_of}; {'unknown', id} if an earlier
--   sending may have run and been forgotten; {'full', id}; or {error code, id, message, seconds until a retry or nil}.
-- needs: calls/lib/accounting calls/lib/admit delivery/lib/handover

-- A full Redis refuses only a script's first write, so this harmless write finds out whether it is full.
local stamped = redis.pcall('SET', key.format, FORMAT, 'NX')
local is_full = type(stamped) == 'table' and stamped.err
if is_full and not is_full:find('OOM', 1, true) then
  error(stamped)
elseif is_full then
  later_steps, last_steps = {}, {}
end

-- A restore keeps out new connections, but a caller may have had one since before it began.
local is_restoring = redis.call('EXISTS', key.restoring) == 1
local RESTORING = 'Redis holds only a part of a backup. Wait for `toolq restore` to end, or run it again.'

local function refuse(call, request, code, message, retry_after, id)
  if not is_full then
    call.state, call.code, call.finished, call.was_refused, call.waiters = 'failed', code, now, true, nil
    call.arguments = type(request.arguments) == 'string' and request.arguments or nil
    account_for(call, nil, message)
  end
  return {code, id or call.id, message or '', retry_after and tostring(retry_after) or false}
end

-- If the first sending got through, its call may by now have run and been forgotten.
local function may_be_forgotten(request)
  local age_ms = (request.resent_after_ms or 0) + (request.earlier_ms or 0)
  return age_ms > 0 and now - age_ms <= usage().forgotten_until
    -- A step's worker may have been frozen since, while another one sent the step and let go of it.
    or request.step and request.step.saved_at <= usage().forgotten_until
end

-- The caller may have lost the MCP session that made the call, so its present one gets the call's questions.
local function pass_on_ownership(id, owner)
  local call = load(id)
  if call and OPEN[call.state] and call.owner ~= owner then
    call.owner = owner
    save(call)
  end
end

local function run(request)
  local call = new_call(request)
  if is_restoring then
    return {'broker_unavailable', call.id, RESTORING, false}
  elseif request.code then
    return refuse(call, request, request.code)
  elseif packed_record(call.id) then
    return {'existing', call.id}
  elseif is_revoked(call.id) then
    -- The cancel overtook this submit, which was sent again after NOSCRIPT.
    return refuse(call, request, 'cancelled', 'The call was cancelled.')
  end
  local original = call.retry_of and load(call.retry_of)
  if original then
    -- A call that never ran gave up its key. The retry takes it again, in case another call has since done the work.
    call.key = original.attempt == 0 and original.key or nil
    local loss = original.session and (session_loss(original) or session_closure(original))
    if loss then
      -- No retry can succeed, so take the call off the list of those that wait for an operator.
      set_member(key.interrupted, original.id, false)
      return refuse(call, request, 'session_lost', loss)
    end
  end
  local holder, code, message, retry_after
  if call.key then
    holder, code, message = key_holder(call, request)
  end
  holder = holder or original and original.retried_as
  if code then
    return refuse(call, request, code, message, nil, holder)
  elseif holder then
    if request.context and not is_full then
      pass_on_ownership(holder, call.owner)
    end
    return {'existing', holder}
  elseif may_be_forgotten(request) then
    return {'unknown', call.id}
  elseif is_full then
    return {'full', call.id}
  end

  code, message, retry_after = charge(call, request)
  if code and request.step and retry_after and retry_after * 1000 <= request.step.patience_ms then
    return {code, call.id, message, tostring(retry_after)}  -- it will be sent again, so this isn't its end
  elseif code then
    return refuse(call, request, code, message, retry_after)
  end
  attach_payloads(call, request)
  -- Only a batch of one is handed over. A larger one is queued, so that workers share it and take it by priority.
  if requests[2] or not hand_over(call, request) then
    enqueue(call)
  end
  note_admission(call, request)
  if original then
    original.retried_as = call.id
    save(original)
    set_member(key.interrupted, original.id, false)
    audit_action(about(call, {type = 'call_retried', by = request.by, retriedAs = call.id}), original.id)
  end
  return 'accepted'
end
