-- Cancels a call in any open state.
-- Given: id, by? (an operator, for the audit trail), spare_running? (leave the call alone if it is running),
--   revoked_ms? (for how long to remember an unknown id, if less than a day), lets_go? (it is a step that its parent is
--   done with).
-- Changes: settles the call as cancelled, and tells its worker. An unknown id is marked as revoked. A step that
--   is let go of starts its retention.
-- Replies: the call's state afterwards; and after spaces, if it keeps steps, its creation time and their numbers. Nil
--   if it is unknown.
-- needs: calls/lib/settle calls/lib/revoking

local function let_go(call)
  call.is_kept = nil
  if call.is_unpublished then
    save(call)
  elseif call.is_unsent then
    call.is_unsent = nil
    set_member(key.outbox, call.id, false)
    retire(call, #save(call), now)
  end
end

local function run(request)
  local call = load(request.id)
  if not call then
    return revoke(request.id, math.min(request.revoked_ms or 86400000, retention().keys_ms))
  end
  if request.lets_go and call.is_kept then
    let_go(call)
  end
  if OPEN[call.state] and not (request.spare_running and (call.state == 'running' or call.steps)) then
    if request.by then
      audit_action(about(call, {type = 'call_cancelled', by = request.by}), call.id)
    end
    settle(call, {state = 'cancelled', code = 'cancelled', message = 'The call was cancelled.'})
    if call.lease then
      tell_worker(call.lease, 'cancel', call.id)
    end
  end
  if FINAL[call.state] and call.kept_steps then
    return call.state .. ' ' .. digits[call.created] .. ' ' .. call.kept_steps
  end
  return call.state
end
