-- Sets aside a call that needs a person's approval.
-- Given: id, lease, delivery, life_ms, summary, digest (of the arguments to approve), arguments? (if they changed),
--   reason? (if a rule holds it).
-- Changes: queued -> held. Takes the call from its lease, stores those arguments, and tells the waiters.
-- Replies: the call's state, or nil if it is unknown.
-- needs: calls/lib/settle

local function run(request)
  local call = load(request.id)
  if not is_holder(call, request) or call.state ~= 'queued' then
    return call and call.state
  elseif length_of(request.arguments) > LARGEST_IN_RECORD and not has_room_for(call, length_of(request.arguments))
  then
    fail(call, 'overloaded', 'The arguments to approve have no room in retention.maxBytes. Try later, or raise it.')
    return call.state
  end
  release_rate(call)
  if request.arguments then
    attach(call, 'approved', request.arguments)
  end
  call.state, call.lease, call.summary, call.held_digest = 'held', nil, request.summary, request.digest
  call.held_at, call.held_reason = now, request.reason
  set_deadline(call, now + request.life_ms)
  save(call)
  emit(about(call, {type = 'tool_held'}), call.id)
  notify(about(call, {type = 'call_held', reason = request.reason}), call.id)
  tell_waiters(call.waiters, call.id, '!{"type":"held"}')
  if call.session then
    advance(call.session)  -- the session may have been lost while the worker had the call
  end
  return 'held'
end
