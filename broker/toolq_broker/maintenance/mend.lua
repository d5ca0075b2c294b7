-- Does a bounded share of the repairs that damage or cancellations call for. Many processes may run it at once.
-- Given: nothing.
-- Changes: sets damaged calls aside, counts the open calls again if their counts are wrong, and clears a lane of the
--   ids of calls that have ended.
-- Replies: 1 if there may be more to do at once, else 0.
-- needs: calls/lib/settle

local AT_ONCE, IDS_AT_ONCE = 100, 2000
local NAMES = {'server', 'tool', 'agent', 'user', 'waiters', 'key', 'digest', 'session', 'worker'}
local PAYLOAD_NAMES = {'arguments', 'context', 'continuation', 'approved'}

-- The fields of a damaged record that are still what they should be. Payloads that it no longer names are deleted.
local function salvage(id, remains)
  local is_read, old = pcall(unpack_call, id, remains)
  old = is_read and old or {}
  -- The call's counts can't be trusted, so it gets an epoch that they never have. The mismatch starts a recount.
  local fields = {server = '', tool = '', attempt = 1, is_task = true, epoch = -1}
  for _, name in ipairs(NAMES) do
    fields[name] = type(old[name]) == 'string' and not old[name]:find('%c') and old[name] or fields[name]
  end
  fields.is_bridged = old.is_bridged == true or nil
  fields.apart = pcall(bytes_apart, old) and old.apart or nil
  for _, name in ipairs(PAYLOAD_NAMES) do
    fields[name] = type(old[name]) == 'string' and old[name] or nil
    if not has_apart(fields, name) then
      strings[payload_key(id, name)] = false
    end
  end
  return fields
end

-- Ends a call as interrupted. Nobody knows whether it ran, so it waits for a person.
local function set_aside(id)
  local call = make_call(id, salvage(id, packed_record(id)))
  load(id)  -- so that it leaves its lane and its lease, if those can be read
  set_member(key.held, id, false)
  end_call(call, {
    state = 'interrupted', code = 'interrupted',
    message = 'Its record in Redis was damaged, so it was set aside. See `toolq doctor`, and check its effects.',
  })
  if call.session then
    attempt(advance, call.session)
  end
end

local function set_damaged_aside()
  local damaged = mending('HRANDFIELD', key.damaged_calls, AT_ONCE, 'WITHVALUES')
  for at = 1, #damaged, 2 do
    if mending('ZSCORE', key.open, damaged[at]) then
      local id = damaged[at]
      local remains = packed_record(id)
      local succeeded, problem = attempt(set_aside, id)
      note_damage('call ' .. id, succeeded and damaged[at + 1] or problem, remains or nil)
      if not succeeded then
        set_member(key.open, id, digits[now + 10000])  -- the sweep reports it again then
      end
    end
  end
  -- Setting one aside reads its record, which reports it again.
  for at = 1, #damaged, 2 do
    redis.call('HDEL', key.damaged_calls, damaged[at])
  end
  return damaged[1]
end

-- Saving a call counts it in the current epoch, so a recount only has to save each open call once.
local function recount()
  local cursor = mending('HGET', key.open_counts, 'cursor')
  if not cursor then
    local calls = mending('ZCARD', key.open)
    if calls == 0 then
      redis.call('UNLINK', key.open_counts)
    elseif calls ~= open_counts.calls or open_counts.bytes <= 0 then
      redis.call('UNLINK', key.open_counts)
      redis.call('HSET', key.open_counts, 'epoch', digits[clock[1] % 1e6 * 1e6 + clock[2] + 1], 'cursor', '0')
      return true
    end
    return false
  end
  local page = mending('ZSCAN', key.open, cursor, 'COUNT', AT_ONCE)
  for at = 1, #page[2], 2 do
    handle_or_report(page[2][at], function(call)
      if (call.epoch or 0) ~= open_counts.epoch or footprints[call.id] == NOTHING then
        save(call)
      end
      -- The call that was set aside may have been its session's first, with nothing left to say so.
      return call.session and call.state == 'queued' and not (call.lane or call.lease) and advance(call.session)
    end)
  end
  set_or_delete(key.open_counts, 'cursor', page[1] ~= '0' and page[1])
  return true
end

-- Goes through a littered lane a page at a time. An id that it misses is dropped when it gets to the front.
local function clear_litter()
  local totals = usage()
  local pass = totals.clearing ~= 0 and totals.clearing or {lane = mending('SPOP', key.littered), offset = 0}
  totals.clearing = nil
  if not pass.lane then
    return
  end
  local list, stale = key.lane .. pass.lane, 0
  local ids = mending('LRANGE', list, pass.offset, pass.offset + IDS_AT_ONCE - 1)
  for at, score in ipairs(ids[1] and redis.call('ZMSCORE', key.open, unpack(ids)) or {}) do
    if not score then
      stale = stale + 1
      redis.call('LSET', list, digits[pass.offset + at - 1], '')
    end
  end
  if stale > 0 then
    redis.call('LREM', list, pass.offset * 2 < redis.call('LLEN', list) and stale or -stale, '')
    drop_if_empty(pass.lane)
  end
  pass.offset = pass.offset + #ids - stale
  totals.clearing = #ids == IDS_AT_ONCE and pass or nil
  return stale * 2 > IDS_AT_ONCE
end

-- The recount compares what is stored, so it runs only when nothing else in this run has changed a call.
local function run(request)
  return request == requests[1] and (set_damaged_aside() or recount() or clear_litter()) and 1 or 0
end
