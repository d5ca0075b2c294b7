-- Saves how far a running call has got, so that any worker can go on from there.
-- Given: id, lease, delivery, checkpoint, steps (how many it has begun), kept_steps?, wait_ms? (give the call back
--   until one of its steps ends, or at most for this long).
-- Changes: stores the checkpoint, and counts the attempts anew. With wait_ms, running -> waiting; or -> queued, if a
--   step has ended since the claim.
-- Replies: if it is stored, the time, or with wait_ms the new state. Otherwise 'overloaded'; or the call's final
--   state; or nil if the delivery is stale.
-- needs: calls/lib/payloads calls/lib/rate calls/lib/waking storage/lib/budget

-- Work that is half done is worth a longer wait for a worker than its caller allowed for the start.
local QUEUE_TIMEOUT_MS = 86400000

local function run(request)
  local call = load(request.id)
  if not is_holder(call, request) or call.state ~= 'running' then
    return call and FINAL[call.state] and call.state or nil
  end
  local growth = length_of(request.checkpoint) - (has_apart(call, 'checkpoint') or 0)
  if growth > 0 and not has_room_for(call, growth) then
    return 'overloaded'
  end
  attach(call, 'checkpoint', request.checkpoint, true)
  call.steps, call.kept_steps, call.checkpoints = request.steps, request.kept_steps, (call.checkpoints or 0) + 1
  call.attempt, call.cut_short = 1, nil
  call.wait, call.is_firm, call.expires = math.max(call.wait, QUEUE_TIMEOUT_MS), nil, nil
  call.deadline = now + call.wait
  if not request.wait_ms then
    save(call)
    return now
  end
  release_rate(call)
  call.state, call.lease, call.deadline = 'waiting', nil, now + request.wait_ms
  if call.has_news then
    wake(call)
  else
    save(call)
  end
  return call.state
end
