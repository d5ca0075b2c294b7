-- Gives a worker waiting calls of one server, in one step, so that no call is ever only in a worker's memory.
-- Given: lease, server, policy (its stamp), free_slots, free_sessions? (if the server has sessions), rate?, rate_ms?,
--   user_slots? (the most calls for one user) with full_users? (those who get none),
--   has_adopted? (without it, nothing is taken while Celery messages wait, since one of them may be more urgent).
-- Changes: moves calls under the lease, opens sessions, parks paused agents' lanes, and stores the worker's capacity.
--   A worker that is left with a free slot and an empty queue stands by for a hand-over.
-- Replies: {above 0 if more calls may wait (their number, if free_slots is 0); for each call its id, its record and its
--   session slot or nil; how many inlets have messages; 1 if the queue has lanes; ms until it should ask again, or
--   nil}. Or nil if the policy is stale.
-- needs: calls/lib/record calls/lib/deadlines calls/lib/rate delivery/lib/fairness

local CALLS_AT_ONCE = 64
-- How long a new session is left for a worker that has more free sessions than the one that asks.
local DEFER_MS = 1000
-- A worker whose lease expired in an outage must ask again: renewing it writes to no queue, so nothing would wake it.
local RENEWAL_MS = 250
-- A lane that joins a bundle wakes no worker, so one that has passed over a bundle's users must ask again.
local PASSED_OVER_MS = 10

-- Returns {connection id, 1 if no call has used it yet}, or false if this worker doesn't host the session.
local function session_slot(call, request)
  local name = key.session .. call.session
  local session = read_hash(name, {'lease', 'opening', 'used', 'lost'})
  if not session.lease and not session.lost then
    local owner = call.server .. '\t' .. (call.agent or '')
    session.lease, session.opening = request.lease, digits[call.deliveries] .. ' ' .. call.id
    redis.call('HSET', name, 'lease', session.lease, 'opening', session.opening, 'since', call.created, 'owner', owner)
    mending('SADD', key.hosted .. request.lease, call.session)
    mending('SADD', key.agent_sessions .. owner, call.session)
    if call.user then
      redis.call('HSET', name, 'user', call.user)
      mending('SADD', key.agent_sessions .. owner .. '\t', call.session)
      mending('SADD', key.agent_sessions .. owner .. '\t' .. call.user, call.session)
    end
  end
  return session.lease == request.lease and {session.opening, session.used and 0 or 1}
end

-- Returns the record, and the session slot or false. Or nil if the call can't be delivered.
local function deliver(call, request)
  footprints[call.id].lane, call.lane = nil, false
  if call.deadline <= now and not extend_after_pause(call) then
    -- The call is now out of its lane, so a later pause mustn't extend its deadline. The next sweep fails it.
    call.is_firm = true
    save(call)
    return set_member(key.open, call.id, '0')
  end
  call.deliveries = (call.deliveries or 0) + 1
  local session = false
  if call.session and request.free_sessions then
    session = session_slot(call, request)
    if not session then
      save(call)
      return set_member(key.open, call.id, '0')  -- the sweep finds out where it belongs
    end
  end
  call.lease, call.rate_ms = request.lease, request.rate_ms
  if request.rate then
    -- Reserve the call's place in the rate while it waits. The claim replaces this with the real span.
    enter_window(math.max(call.deadline, now + call.rate_ms), rate_entry(call))
  end
  return save(call), session
end

-- Adds the calls that were popped from these lanes to `found`. Most need only the first part of their record changed.
local function deliver_all(ids, lanes, request, found)
  local needs_whole_call, lease = request.rate or request.free_sessions or open_counts.epoch > 0, request.lease
  local taken, moved = key.taken .. lease, setmetatable({}, ZERO_BY_DEFAULT)
  fetch(ids)
  for at, id in ipairs(ids) do
    local packed, session = packed_records[id], false
    local is_read, lane, _, deliveries, deadline, rest = pcall(unpack_delivery, packed)
    if is_read and lane == lanes[at] and not needs_whole_call and deliveries == '' and (tonumber(deadline) or 0) > now
      and classes[lane] < OPENING then
      packed = pack_delivery('', lease, '1', deadline) .. packed:sub(rest)
      write_record(id, packed)
      set_member(taken, id, true, true)
      moved[lane], footprints[id] = moved[lane] + 1, nil
    else
      packed = handle_or_report(id, function(call)
        if call.lane == lanes[at] then
          packed, session = deliver(call, request)
          return packed
        end
      end)
    end
    if packed then
      local length = #found
      found[length + 1], found[length + 2], found[length + 3] = id, packed, session
    end
  end
  for lane, count in pairs(moved) do
    local _, _, _, agent, user = parse_lane(lane)
    local fields = counts_for(agent, request.server, user)
    repeat
      open_counts[fields.backlog] = open_counts[fields.backlog] - count
      open_counts[fields.running] = open_counts[fields.running] + count
      fields = fields.narrower
    until not fields
  end
end

-- Returns the other workers' total and largest capacity, and whether this worker is listed along with others.
local function others_capacity(request)
  local capacities, total, most = mending('HGETALL', key.capacity .. request.server), 0, 0
  local is_listed = false
  for at = 1, #capacities, 2 do
    if capacities[at] == request.lease then
      is_listed = true
    elseif is_live(capacities[at]) then
      total, most = total + capacities[at + 1], math.max(most, tonumber(capacities[at + 1]))
    end
  end
  return total, most, is_listed and #capacities > 2
end

local function has_waited_little(queue)
  local first = first_lanes(queue, OPENING, OPENING, 1)[1]
  local lane = first and lanes_in(first, 1)[1]
  local id = lane and mending('LINDEX', key.lane .. lane, '0')
  local call = id and load(id)
  return call and now - call.created < DEFER_MS
end

-- Beyond a bundle's first few lanes, each counts as one call.
local function count_waiting(queue, first_class, last_class)
  local found, sum = first_lanes(queue, first_class, last_class, SPARE_LANES), 0
  for at = 1, #found, 2 do
    local _, _, _, agent, user = parse_lane(found[at])
    if not is_agent_paused(agent) then
      local lanes = user and lanes_in(found[at], SPARE_USERS) or {found[at]}
      sum = sum + (user and redis.call('ZCARD', key.bundle .. found[at]) - #lanes or 0)
      for _, lane in ipairs(lanes) do
        sum = sum + mending('LLEN', key.lane .. lane)
      end
    end
  end
  return sum
end

local function run(request)
  local server, found = request.server, {}
  mending('HDEL', key.standby .. server, request.lease)
  if policy('stamp') ~= request.policy then
    return
  end
  local shared, own = queue_key(server), queue_key(server, request.lease)
  local messages = redis.call('EXISTS', inlets(server))
  local function reply(waiting, again_ms)
    return {waiting, found, messages, redis.call('EXISTS', shared), again_ms or false}
  end
  if not is_live(request.lease) then
    return reply(0, RENEWAL_MS)
  elseif is_server_paused(server) or (messages > 0 and not request.has_adopted) then
    return reply(0)
  end
  local allowed, again_ms = CALLS_AT_ONCE, false
  if request.rate then
    allowed, again_ms = window_capacity(rate_window(request), request.rate, request.rate_ms)
    if allowed == 0 then
      return reply(0, again_ms)
    end
    allowed = math.min(allowed, CALLS_AT_ONCE)
  end

  -- Returns how many it took.
  local function take_from(queue, first_class, last_class, most)
    local before, ids, lanes = #found / 3
    repeat
      local wanted = math.min(before + most, allowed) - #found / 3
      if wanted > 0 and entries_left > 0 then
        ids, lanes = pop_fairly(queue, first_class, last_class, wanted)
        entries_left = entries_left - (ids and #ids + 10 or 0)
        deliver_all(ids or {}, lanes, request, found)
      end
    until wanted <= 0 or entries_left <= 0 or not ids
    return #found / 3 - before
  end

  limit_users(request.user_slots, request.full_users or {})
  local free, free_sessions = request.free_slots, request.free_sessions
  local elsewhere, most_elsewhere, is_shared = others_capacity(request)
  local has_own, last_class = redis.call('EXISTS', own) == 1, free_sessions and OPENING - 1 or OPENING
  if free_sessions then
    -- Under a rate, open sessions and new ones take turns to go first, or either kind could starve the other.
    if clock[2] % 2 == 0 or not request.rate then
      take_from(own, READY, READY, allowed)
    end
    while free_sessions > 0 do
      if most_elsewhere > free_sessions and has_waited_little(shared) then
        again_ms = DEFER_MS / 4
        break
      elseif take_from(shared, OPENING, OPENING, 1) == 0 then
        break
      end
      free_sessions = free_sessions - 1
    end
    take_from(own, READY, READY, allowed)
  end
  free = free - (has_own and take_from(own, ROUTED, ROUTED, free) or 0)
  -- If the workers together could take the whole backlog, each takes a share in proportion to its free slots.
  local share = free
  if elsewhere > 0 and free > 0 and not free_sessions then
    share = math.min(free, math.max(1, math.ceil(backlog(server) * free / (free + elsewhere))))
  end
  local left = share - take_from(shared, 0, last_class, share)
  if is_shared then
    redis.call('HSET', key.capacity .. server, request.lease, digits[free_sessions or free - share + left])
  end

  local waiting = 0
  if #found / 3 >= allowed or entries_left <= 0 then
    waiting = 1
    again_ms = again_ms or not found[1] and 1
  elseif request.free_slots == 0 then
    -- A worker with no free slot asks in order to learn whether another connection is worth opening.
    waiting = count_waiting(shared, 0, last_class) + count_waiting(own, ROUTED, ROUTED)
  elseif left == 0 then
    local lane = first_lanes(shared, 0, last_class, 1)[1] or has_own and first_lanes(own, ROUTED, ROUTED, 1)[1]
    waiting = lane and 1 or 0
  end
  if room.has_passed_over then
    again_ms = math.min(again_ms or math.huge, PASSED_OVER_MS + math.floor(room.full / 5))
  end
  if waiting == 0 and free - share + left > 0 and not free_sessions and not request.rate then
    stand_by(request.lease, server, request.policy)
  end
  return reply(waiting, again_ms)
end
