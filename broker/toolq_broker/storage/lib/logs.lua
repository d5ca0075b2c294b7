-- Writes and trims the four logs, which are streams: the audit trail, its refusals, the events and the notices.
-- A batch's items share one stream entry, whose id has the number of the last. The numbers run on without a break, so
-- a reader sees how many items it missed. Refusals are numbered with the audit trail, and stored apart so that a flood
-- of them pushes out nothing else.
-- needs: storage/lib/usage

local LOGS = {
  {kind = 'audit', stream = key.audit, series = 'audit'},
  {kind = 'refusals', stream = key.refusals, series = 'audit'},
  {kind = 'events', stream = key.events, series = 'events', most = 20000},
  {kind = 'notices', stream = key.notices, series = 'notices', most = 100000},
}
for _, log in ipairs(LOGS) do
  LOGS[log.kind] = log
end

-- `subject` is the id of the call that the item is about, or empty. `item` is a MessagePack map, or a final record.
local function append(log, subject, item)
  local words = log.words
  if not words then
    words = {'batch', ''}
    log.words, log.length, log.bytes = words, 2, 0
  end
  local length = log.length
  words[length + 1], words[length + 2] = subject, item
  log.length, log.bytes = length + 2, log.bytes + #subject + #item + 8
end

local function emit(event, call_id)
  append(LOGS.events, call_id or '', cmsgpack.pack(event))
end

-- Webhooks send these on.
local function notify(event, call_id)
  append(LOGS.notices, call_id or '', cmsgpack.pack(event))
end

-- An operator's action goes to the events as well as to the audit trail.
local function audit_action(action, call_id)
  local item = cmsgpack.pack(action)
  append(LOGS.audit, call_id or '', item)
  append(LOGS.events, call_id or '', item)
end

local function about(call, event)
  event.tool, event.server, event.agent, event.user = call.tool, call.server, call.agent, call.user
  return event
end

local function most_items(log)
  return log.most or retention().audit_entries
end

-- A log is trimmed a segment at a time. Each is noted as {the id of its last entry, its bytes, its items}, so trimming
-- needn't read what it drops. `usage()[kind .. '_log']` has the log's items, and the unfinished segment's size.
local function log_state(log)
  local totals, field = usage(), log.kind .. '_log'
  totals[field] = totals[field] ~= 0 and totals[field] or {items = 0, new_bytes = 0, new_items = 0}
  return totals[field]
end

local function count_written(log, id, bytes, items)
  local state = log_state(log)
  usage()[log.kind] = usage()[log.kind] + bytes
  state.items, state.new_bytes, state.new_items = state.items + items, state.new_bytes + bytes, state.new_items + items
  if state.new_items >= math.max(32, math.min(1000, most_items(log) / 100))
    or state.new_bytes >= math.min(1000000, retention().max_bytes / 200) then
    mending('RPUSH', key.segments .. log.kind, cmsgpack.pack(id, state.new_bytes, state.new_items))
    state.new_bytes, state.new_items = 0, 0
  end
end

-- Drops the oldest segment, if `least_items` would be left. Returns whether it did.
local function trim(log, least_items)
  local segments, state = key.segments .. log.kind, log_state(log)
  local oldest = mending('LINDEX', segments, '0')
  local is_read, id, bytes, items = pcall(cmsgpack.unpack, oldest)
  if not oldest or (is_read and items and state.items - items < least_items) then
    return false
  end
  redis.call('LPOP', segments)
  local ms, number = id:match('(%d+)-(%d+)')
  mending('XTRIM', log.stream, 'MINID', ms .. '-' .. digits[number + 1])
  usage()[log.kind], state.items = math.max(0, usage()[log.kind] - bytes), math.max(0, state.items - items)
  return true
end

-- Returns the time and the number of the newest item in a series, as its streams have them.
local function last_in(series)
  local last = {0, 0}
  for _, log in ipairs(LOGS) do
    local entry = log.series == series and mending('XREVRANGE', log.stream, '+', '-', 'COUNT', '1')[1]
    if entry then
      local ms, number = entry[1]:match('(%d+)-(%d+)')
      last = {math.max(last[1], tonumber(ms)), math.max(last[2], tonumber(number))}
    end
  end
  return last
end

local function write_log(log)
  local totals, field, items = usage(), log.series .. '_last', log.length / 2 - 1
  local last = totals[field] ~= 0 and totals[field] or last_in(log.series)
  local ms, number = math.max(now, last[1]), last[2] + items
  local id = ('%d-%d'):format(ms, number)
  totals[field] = nil  -- so that the stream is asked again, should it refuse this id
  mending('XADD', log.stream, id, unpack(log.words))
  totals[field] = {ms, number}
  count_written(log, id, math.floor(log.bytes * 1.08) + 20, items)
  for _ = 1, 4 do
    if log_state(log).items <= most_items(log) or not trim(log, most_items(log)) then
      break
    end
  end
end

for _, log in ipairs(LOGS) do
  after_batch(function()
    return log.words and write_log(log)
  end)
end
