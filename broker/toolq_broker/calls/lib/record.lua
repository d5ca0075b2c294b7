-- Loads and saves a call's record.
-- A script changes a call's state by setting its fields and saving it. `save` works out the rest from what has changed:
-- the call's lane, its lease's set, the indexes and the counts. It only gathers writes, so these all agree with the
-- record, wherever a request raises.
-- needs: calls/lib/layout calls/lib/lanes calls/lib/open_counts redis/lib/indexes storage/lib/usage

local FINAL = {completed = true, failed = true, cancelled = true, interrupted = true}
local OPEN = {scheduled = true, queued = true, held = true, running = true, waiting = true}

local function payload_key(id, name)
  return key.payload .. name .. ':' .. id
end

-- `call.apart` has the bytes of each payload that has a key of its own.
local function bytes_apart(call)
  local sum = 0
  for _, bytes in pairs(call.apart) do
    sum = sum + bytes
  end
  return sum
end

-- What an open call takes, with its place in a lane and in the index, but for its common fields and its payloads.
local OPEN_CALL_BYTES = 480
-- A user's call may have a lane and counts to itself, each of which has the user's name.
local USER_BYTES, USER_NAME_COPIES = 600, 7

local function other_bytes(call)
  return #(call.context or '') + #(call.approved or '') + #(call.continuation or '') + #(call.kept_steps or '')
    + (call.apart and bytes_apart(call) or 0)
end

-- When the sweep must next look at a call.
local function due_time(call)
  local state = call.state
  if FINAL[state] then
    return now + 3600000
  elseif call.same_as then
    return now
  elseif state == 'scheduled' then
    return math.min(call.eta, call.deadline)
  elseif not call.lane then
    return math.min(call.delayed_until or math.huge, call.deadline)
  elseif classes[call.lane] == ROUTED then
    -- Its worker may stop taking calls, which nothing else would notice.
    return math.min(call.deadline, now + 500 + math.floor((now - call.created) / 8))
  end
  return call.deadline
end

local NOTHING = {bytes = 0}

-- The fields of the counts that a call is in.
local counts_by_common = setmetatable({}, {__index = function(known, common)
  local fields = commons[common].__index
  known[common] = counts_for(fields.agent, fields.server, fields.user)
  return known[common]
end})

-- All that is derived from a call. A final one counts as open until its outbox entry is sent.
local footprints = {}
local function footprint(call)
  local state = call.state
  local is_open = OPEN[state]
  if not is_open and not call.is_unsent then
    return NOTHING
  end
  local bytes = OPEN_CALL_BYTES + #call.common + #(call.arguments or '') + (call.has_others and other_bytes(call) or 0)
  if call.user then
    bytes = bytes + USER_BYTES + USER_NAME_COPIES * #call.user
  end
  if not is_open then
    return {state = state, bytes = bytes + call.outcome_bytes}
  end
  local lease, lane = call.lease or nil, call.lane or nil
  return {
    state = state, bytes = bytes, lease = lease, lane = lane, deadline = call.deadline,
    counted_as = lease and 'running' or (lane and classes[lane] ~= READY or call.delayed_until) and 'backlog',
  }
end

-- Has the sweep set an open call aside.
local function report_damage(id, reason)
  if mending('ZSCORE', key.open, id) then
    mending('HSETNX', key.damaged_calls, id, reason)
  end
end

local function decode(id, packed)
  local call = unpack_call(id, packed)
  assert((OPEN[call.state] and call.deadline or FINAL[call.state] and 0) + call.created + call.attempt)
  footprints[id] = footprints[id] or footprint(call)
  return call
end

-- Returns a fresh copy of the call, or nil if it is unknown or its record is damaged.
local function load(id)
  local packed = packed_records[id] or packed_record(id)
  if packed then
    local is_sound, call = pcall(decode, id, packed)
    if is_sound then
      return call
    end
    report_damage(id, 'Its record could not be read.')
  end
end

local function update_counts(call, old, new)
  local counts, fields, growth = open_counts, counts_by_common[call.common], new.bytes - old.bytes
  local is_open = OPEN[new.state]
  repeat
    local was, is = fields[old.counted_as], fields[new.counted_as]
    if was ~= is then
      if was then
        counts[was] = counts[was] - 1
      end
      if is then
        counts[is] = counts[is] + 1
      end
    end
    if growth ~= 0 then
      counts[fields.bytes] = counts[fields.bytes] + growth
    end
    if OPEN[old.state] ~= is_open then
      counts[fields.calls] = counts[fields.calls] + (is_open and 1 or -1)
    end
    fields = fields.narrower
  until not fields
  if growth ~= 0 then
    counts.bytes = counts.bytes + growth
  end
  if (old.state == 'waiting') ~= (new.state == 'waiting') then
    counts.waiting = counts.waiting + (new.state == 'waiting' and 1 or -1)
  end
  if (old == NOTHING) ~= (new == NOTHING) then
    local change = old == NOTHING and 1 or -1
    counts.calls = counts.calls + change
    if call.key then
      counts.keys = counts.keys + change
    end
  end
end

local function update_indexes(call, old, new, is_recounted)
  local id, old_lease, lease, old_lane, lane = call.id, old.lease, new.lease, old.lane, new.lane
  if new == NOTHING then
    set_member(key.open, id, false)
  elseif old == NOTHING or is_recounted
    or not lease and (old_lease or old_lane ~= lane or old.state ~= new.state or old.deadline ~= new.deadline) then
    set_member(key.open, id, digits[due_time(call)])
  end
  if old_lease ~= lease then
    if old_lease then
      set_member(key.taken .. old_lease, id, false, true)
    end
    if lease then
      set_member(key.taken .. lease, id, true, true)
    end
  end
  if old_lane ~= lane then
    if old_lane then
      leave_lane(old_lane, id)
    end
    if lane then
      enter_lane(lane, call)
    end
  end
  if (old.state == 'held') ~= (new.state == 'held') then
    set_member(key.held, id, new.state == 'held' and digits[now])
  end
end

-- Returns the packed record. Give it as `packed` if the call is final, and was packed already.
local function save(call, packed)
  local id, epoch = call.id, open_counts.epoch
  local old, is_recounted = footprints[id] or NOTHING, (call.epoch or 0) ~= epoch
  if is_recounted then
    call.epoch = epoch
  end
  packed = packed or pack(call)
  local new = footprint(call)
  update_indexes(call, old, new, is_recounted)
  update_counts(call, is_recounted and NOTHING or old, new)
  write_record(id, packed)
  footprints[id] = new
  return packed
end

-- A worker may be given the same call twice. The delivery number tells its stale requests from its current ones.
local function is_holder(call, request)
  return call and call.lease == request.lease and call.deliveries == request.delivery
end

-- Runs a step on a call that an index has led to. If it has no record, or the step raises, the call is reported, so
-- that it holds up no other. Returns the step's value.
local function handle_or_report(id, step)
  local call = load(id)
  local succeeded, value = false, 'Its record was missing.'
  if call then
    succeeded, value = attempt(step, call)
  end
  if succeeded then
    return value
  end
  report_damage(id, value)
end
