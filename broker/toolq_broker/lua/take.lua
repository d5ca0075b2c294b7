-- needs: settle
-- Moves up to `count` waiting calls of a server under a lease, in one step, so that none is ever only in a
-- worker's memory. Celery messages at the front are shown, not moved: the worker adopts them, and asks again.
-- Replies with whether more may be waiting, the calls, and the messages.

local BYTES_AT_ONCE, ENTRIES_AT_ONCE = 4000000, 2048
local DELIVERED_FIELDS = {
  'state', 'lease', 'deadline', 'turn', 'attempt', 'tool', 'arguments', 'agent', 'timeout', 'lineage', 'has_sequel',
  'method', 'context',
}

local function hold(id, lease)
  local call = read_hash(key.call .. id, DELIVERED_FIELDS)
  if call.state ~= 'queued' or call.lease then
    return
  elseif tonumber(call.deadline) <= now then
    return expire(load(id))
  end
  local turn = (call.turn or 0) + 1
  redis.call('HSET', key.call .. id, 'lease', lease, 'turn', turn)
  redis.call('SADD', key.held .. lease, id)
  return {
    id, turn, tonumber(call.attempt or 0), call.tool, call.arguments,
    call.agent or false, tonumber(call.timeout) or false, call.lineage or false, call.has_sequel or false,
    call.method, call.context or false,
  }
end

local function show_messages(list, count)
  local messages, bytes = {}, 0
  while #messages < count and bytes < BYTES_AT_ONCE do
    local index = -#messages - 1
    local entry = redis.call('LINDEX', list, index)
    if not entry or referenced_id(entry) then
      break
    end
    messages[#messages + 1], bytes = {list, index, entry}, bytes + #entry
  end
  return messages
end

local function run(request)
  local calls, count, bytes, seen = {}, tonumber(request.count), 0, 0
  if not is_live(request.lease) then
    return {0, calls, {}}
  end
  for _, list in ipairs({routed_list(request.lease, request.server), unpack(queue_lists(request.server))}) do
    local entry = redis.call('RPOP', list)
    while entry do
      local id = referenced_id(entry)
      if not id then
        redis.call('RPUSH', list, entry)
        return {1, calls, show_messages(list, count - #calls)}
      end
      local call = hold(id, request.lease)
      if call then
        calls[#calls + 1], bytes = call, bytes + #call[5]
      end
      seen = seen + 1
      if #calls == count or bytes >= BYTES_AT_ONCE or seen == ENTRIES_AT_ONCE then
        return {1, calls, {}}
      end
      entry = redis.call('RPOP', list)
    end
  end
  return {0, calls, {}}
end
