-- Cancels a call in any open state.
-- Given: id, by? (an operator, for the audit trail), spare_running? (leave the call alone if it is running),
--   revoked_ms? (for how long to remember an unknown id, if less than a day).
-- Changes: settles the call as cancelled, and tells its worker. An unknown id is marked as revoked.
-- Replies: the call's state afterwards, or nil if it is unknown.
-- needs: calls/lib/settle calls/lib/revoking

local function run(request)
  local call = load(request.id)
  if not call then
    return revoke(request.id, math.min(request.revoked_ms or 86400000, retention().keys_ms))
  end
  if OPEN[call.state] and not (request.spare_running and call.state == 'running') then
    if request.by then
      audit_action(about(call, {type = 'call_cancelled', by = request.by}), call.id)
    end
    settle(call, {state = 'cancelled', code = 'cancelled', message = 'The call was cancelled.'})
    if call.lease then
      tell_worker(call.lease, 'cancel', call.id)
    end
  end
  return call.state
end
