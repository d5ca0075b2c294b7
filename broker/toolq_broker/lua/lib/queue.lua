-- A queue holds references to records, and Celery messages that have no record yet. Workers pop from the
-- right. A reference to a call that is no longer waiting is harmless: whoever meets it drops it.

local REFERENCE = 'call:'
local NEAR_AN_END = 1024

local function referenced_id(entry)
  return entry:sub(1, #REFERENCE) == REFERENCE and entry:sub(#REFERENCE + 1)
end

local function queue_list(server, priority)
  local step = math.floor((priority or 0) / 3) * 3
  return key.queue .. server .. (step > 0 and PRIORITY_SEPARATOR .. step or '')
end

local function queue_lists(server)
  return {queue_list(server, 0), queue_list(server, 3), queue_list(server, 6), queue_list(server, 9)}
end

local function routed_list(lease, server)
  return key.routed .. lease .. ':' .. server
end

local function enqueue(call, command)
  redis.call(command, queue_list(call.server, call.priority), REFERENCE .. call.id)
end

-- Searching a long list would stall Redis, so an entry deep inside is left until it reaches the front.
local function remove_entry(list, entry)
  if redis.call('LPOS', list, entry, 'RANK', -1, 'MAXLEN', NEAR_AN_END) then
    redis.call('LREM', list, -1, entry)
  elseif redis.call('LPOS', list, entry, 'MAXLEN', NEAR_AN_END) then
    redis.call('LREM', list, 1, entry)
  end
end
