-- Approves or denies a held call.
-- Given: id, by, decision (a unique id, to recognize a resend), reason?, refusal? (the error message: deny the call),
--   digest? (of the arguments that the person saw).
-- Changes: held -> queued (at the front) or failed, with an audit entry. A call past its deadline expires instead.
-- Replies: 1 if this decision took effect, 0 if the call wasn't held or has other arguments, nil if it is unknown.
-- needs: calls/lib/settle

local function run(request)
  local call = load(request.id)
  if not call then
    return
  elseif call.state == 'held' and call.deadline <= now then
    expire(call)
  end
  if call.state ~= 'held' or (request.digest and request.digest ~= call.held_digest) then
    return call.decision == request.decision and 1 or 0
  end
  call.decided_by, call.decision = request.by, request.decision
  local action = about(call, {
    type = request.refusal and 'call_denied' or 'call_approved', by = request.by, heldDigest = call.held_digest,
    message = request.reason,
  })
  if request.refusal then
    audit_action(action, call.id)
    fail(call, 'denied', request.refusal)
  else
    call.state = 'queued'
    set_deadline(call, now + call.wait)
    place(call)
    save(call)
    audit_action(action, call.id)
  end
  return 1
end
