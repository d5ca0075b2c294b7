-- Checks a new call against its idempotency key and the limits, and prepares its record. For submit and adopt alike.
-- A request has the `call` as its caller made it, its `arguments`, `context` and `continuation`, and `max_queued`.
-- On a Cluster it may have `pending_elsewhere` and `rate_wait_ms`, and for a user `user_pending_elsewhere` and
-- `user_rate_refusal`, from partitions/quotas.py.
-- needs: calls/lib/idempotency calls/lib/parking calls/lib/payloads calls/lib/queueing calls/lib/rate
-- needs: calls/lib/user_limits redis/lib/replication storage/lib/budget

local MOST_WAITING_IN_A_SESSION = 1000
local TYPICAL_BYTES = 600  -- of an open call, but for its payloads

local function new_call(request)
  local call = make_call(request.id, request.call)
  call.deadline = now + (call.wait or 0)
  return call
end

local has_revocations
local function is_revoked(id)
  has_revocations = has_revocations or redis.call('EXISTS', key.revoked)
  return has_revocations == 1 and tonumber(redis.call('ZSCORE', key.revoked, id) or 0) > now
end

-- Returns the id of the call that has this idempotency key, and an error code and message if it can't be reused.
local function key_holder(call, request)
  local id, fingerprint = read_key(call.key)
  local second = fingerprint ~= request.fingerprint and read_key(second_key(call.key, request.fingerprint))
  if second then
    id = second
  end
  if id and not second and fingerprint ~= request.fingerprint then
    return id, 'key_conflict',
      'This key belongs to call ' .. id .. ', which has another tool or other arguments. Use a new key.'
  elseif id and not packed_record(id) then
    return id, 'expired',
      'This key belongs to call ' .. id .. ', which may have run and whose result is no longer kept.'
  end
  return id
end

local function excess(call, quota, request)
  -- A call's only open step takes its place under maxPending, or parents could keep all their steps out.
  if quota.pending > 0 and not (request.step and request.step.is_only_one)
    and open_counts[counts_by_common[call.common].calls] + (request.pending_elsewhere or 0) >= quota.pending then
    return 'The agent has ' .. quota.pending .. ' open calls, which is its maxPending.', 1000
  elseif quota.count == 0 or request.is_prepaid then
    return
  elseif (quota.remaining or 0) == 0 and not quota.wait_ms and not request.rate_wait_ms then
    quota.window = key.agent_rate .. digits[quota.span_ms] .. ':' .. (call.agent or '')
    quota.remaining, quota.wait_ms = window_capacity(quota.window, quota.count, quota.span_ms)
  end
  local wait_ms = request.rate_wait_ms or quota.wait_ms
  if wait_ms then
    return 'The agent has made ' .. quota.count .. ' calls in ' .. quota.span_ms / 1000 .. ' s, which is its rate.',
      wait_ms
  end
end

-- A paused agent's calls are in the backlog, but mustn't keep other agents out of the queue.
local parked_calls = {}
local function is_queue_full(call, most)
  local waiting, server = open_counts[counts_by_common[call.common].backlog], call.server
  if waiting < most or is_agent_paused(call.agent) then
    return waiting >= most
  elseif not parked_calls[server] then
    parked_calls[server] = count_parked(server)
  end
  return waiting - parked_calls[server] >= most
end

local shortage
local function replica_shortage()
  if shortage == nil then
    local minimum = tonumber(policy('min_replicas')) or 0
    local found = minimum > 0 and read_replication()
    if minimum > 0 and not found then
      shortage = "Redis hides INFO, so its replicas can't be counted for minReplicas. Give toolq's user +info."
    else
      shortage = found and #found.healthy < minimum and 'Redis has too few healthy replicas: ' .. #found.healthy
        .. ', and minReplicas is ' .. minimum .. '. The call was not run. Try again when they are back.'
    end
  end
  return shortage
end

local function overload(call, request)
  local bytes = TYPICAL_BYTES + length_of(request.arguments) + length_of(request.context)
    + length_of(request.continuation)
  local of_user = counts_by_common[call.common].of_user
  if call.session and mending('LLEN', key.session_calls .. call.session) >= MOST_WAITING_IN_A_SESSION then
    return 'The session has ' .. MOST_WAITING_IN_A_SESSION .. ' open calls. Wait for some of them.'
  elseif is_queue_full(call, request.max_queued) then
    return "The queue of server '" .. call.server .. "' is full (maxQueued is " .. request.max_queued
      .. '). Try again later, or add workers.'
  elseif not has_room_for(call, bytes) then
    return "The agent's open calls fill their share of retention.maxBytes. Try again later, or raise it."
  elseif call.key and not has_room_for_a_key(call.agent) then
    return 'Idempotency keys fill their share of retention.maxBytes. Raise it, or lower retention.keysMs.'
  elseif not of_user then
    return
  end
  -- As an agent does with the budget, a user leaves others a part of the queue and of its agent's share.
  if is_queue_full(call, request.max_queued - math.ceil(open_counts[of_user.backlog] / HELD_PER_FREE)) then
    return "The user's calls fill their share of the queue of server '" .. call.server .. "' (maxQueued is "
      .. request.max_queued .. '). Wait for some of them.'
  elseif not has_room_for(call, bytes + open_counts[of_user.bytes] / HELD_PER_FREE) then
    return "The user's open calls fill their share of retention.maxBytes. Wait for some of them."
  end
end

-- Counts a new call against the rates. If a limit refuses it, returns a code, a message and the seconds to wait.
local function charge(call, request)
  local message = call.session and session_loss(call)
  if message then
    return 'session_lost', message
  end
  local quota, own = quota_of(call.agent), call.user and limits_of_user(call.agent, call.user)
  local limit, wait_ms = excess(call, quota, request)
  if own and not limit then
    limit, wait_ms = own.excess(open_counts[counts_by_common[call.common].of_user.calls], request)
  end
  if limit then
    return 'rate_limited', limit .. ' Try again in ' .. wait_ms / 1000 .. ' s.', wait_ms / 1000
  end
  message = replica_shortage() or overload(call, request)
  if message then
    return 'overloaded', message, 1
  end
  if quota.count > 0 and not request.is_prepaid then
    quota.remaining = quota.remaining - 1
    enter_window(now + quota.span_ms, quota.window, call.id)
  end
  if own and not request.is_prepaid then
    own.charge(call.id)
  end
end

local function attach_payloads(call, request)
  if request.arguments then
    attach(call, 'arguments', request.arguments)
  end
  if request.context then
    attach(call, 'context', request.context)
  end
  if request.continuation then
    attach(call, 'continuation', request.continuation)
  end
end

-- For a call that has just been saved for the first time.
local function note_admission(call, request)
  if call.key then
    write_key(call.key, key_value(request.fingerprint, call.id, call.server))
  end
  local totals = usage()
  if totals.allowed > 0 then
    totals.allowed = math.max(0, totals.allowed - 2 * footprints[call.id].bytes)
  end
end
