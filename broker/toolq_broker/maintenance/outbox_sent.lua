-- Notes that what a final call had in the outbox has been sent.
-- Given: id, is_kept? (it is a step whose parent is open, so it stays in the outbox).
-- Changes: starts the call's retention period. Deletes its continuation, unless a backup may have missed the next step.
-- Replies: nil.
-- needs: calls/lib/payloads calls/lib/waking storage/lib/eviction

local function run(request)
  local call = redis.call('ZREM', key.outbox, request.id) == 1 and load(request.id)
  if call and call.is_kept and request.is_kept then
    call.is_unpublished = nil
    save(call)
    set_member(key.outbox, call.id, digits[now + KEPT_CHECK_MS])
  elseif call and call.is_unsent then
    if (call.continuation or has_apart(call, 'continuation')) and redis.call('EXISTS', key.backing_up) == 0 then
      detach(call, 'continuation')
    end
    call.is_unsent, call.is_unpublished, call.is_kept, call.kept_steps = nil, nil, nil, nil
    retire(call, #save(call), now)
  end
end
