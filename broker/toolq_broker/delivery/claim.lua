-- Lets a worker start a call. The worker sends nothing to the server until this replies 1.
-- Given: id, lease, delivery, worker, policy (its stamp), repeatable?, summary? (if the record's differs), rate_ms?,
--   is_woken? (it goes on in the same attempt), and for a session's call its session and connection_id.
-- Changes: queued -> running. Counts the attempt and the server's rate, marks the session as used, and emits an event.
-- Replies: 1; or 0 if the call has ended or is paused, or the delivery, lease, policy or connection id is stale.
-- needs: calls/lib/layout calls/lib/policy calls/lib/rate delivery/lib/workers storage/lib/logs

-- Calls take varying times from the claim to the server. Each counts this much longer, so the server sees no excess.
local RATE_MARGIN_MS = 50

local function may_start(call, request)
  local connection_id = request.connection_id
  return policy('stamp') == request.policy and not is_call_paused(call)
    and (not connection_id or redis.call('HGET', key.session .. request.session, 'opening') == connection_id)
end

-- Most of a batch's calls have the same one.
local last = {}
local function start_event(call, worker, attempt)
  if call ~= last.call or worker ~= last.worker or attempt ~= last.attempt then
    local event = cmsgpack.pack(about(call, {type = 'tool_start', worker = worker, attempt = attempt}))
    last = {call = call, worker = worker, attempt = attempt, event = event}
  end
  return last.event
end

-- Nothing is derived from what a claim changes, so it needn't load and save the whole call.
local function run(request)
  local id, worker = request.id, request.worker
  local packed = packed_records[id] or packed_record(id)
  local is_read, _, lease, delivery, _, middle = pcall(unpack_delivery, packed)
  if not is_read or lease ~= request.lease or delivery ~= digits[request.delivery] or not is_live(lease) then
    return 0
  end
  local state, attempt, started, _, _, summary, common, rest = unpack_claim(packed, middle)
  local call = commons[common].__index
  if state ~= 'queued' or not may_start(call, request) then
    return state == 'running' and 1 or 0
  end
  attempt = numbers[attempt]
  if not request.is_woken then
    attempt, started = attempt + 1, digits[now]
    append(LOGS.events, id, start_event(call, worker, attempt))
  end
  if request.connection_id then
    redis.call('HSET', key.session .. request.session, 'used', 1)
  end
  if request.rate_ms then
    local entry = {id = id, server = call.server, rate_ms = request.rate_ms, deliveries = request.delivery}
    enter_window(now + request.rate_ms + RATE_MARGIN_MS, rate_entry(entry))
  end
  local claim =
    pack_claim('running', digits[attempt], started, worker, request.repeatable, request.summary or summary, common)
  write_record(id, packed:sub(1, middle - 1) .. claim .. packed:sub(rest))
  return 1
end
