-- Notes that what a final call had in the outbox has been sent.
-- Given: id, and perhaps stays (its steps or its parent have yet to be told) or is_kept (its parent is open).
-- Changes: deletes its continuation, unless a backup may have missed the next step. With neither of those fields, it
--   takes the call out of the outbox and starts its retention period.
-- Replies: nil.
-- needs: calls/lib/payloads calls/lib/waking storage/lib/eviction

local function run(request)
  local call = redis.call('ZSCORE', key.outbox, request.id) and load(request.id)
  if not (call and call.is_unsent) then
    redis.call('ZREM', key.outbox, request.id)
    return
  end
  if (call.continuation or has_apart(call, 'continuation')) and redis.call('EXISTS', key.backing_up) == 0 then
    detach(call, 'continuation')
  end
  call.is_unpublished = nil
  if request.stays then
    save(call)
  elseif call.is_kept and request.is_kept then
    save(call)
    set_member(key.outbox, call.id, digits[now + KEPT_CHECK_MS])
  else
    call.is_unsent, call.is_kept, call.kept_steps = nil, nil, nil
    redis.call('ZREM', key.outbox, call.id)
    retire(call, #save(call), now)
  end
end
