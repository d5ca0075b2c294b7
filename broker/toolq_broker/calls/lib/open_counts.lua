-- The counts of open calls: in all, and for each agent, user and server. Only calls/lib/record changes them, by the
-- difference between a record as it was read and as it is saved, so they can't drift from the records.
-- After damage, the sweep empties them and starts a new epoch. A call counts once its record has that epoch.

-- A count is read when it is first used. Those that have changed are written at the batch's end.
local counts_as_read = {}
local open_counts = setmetatable({}, {__index = function(known, field)
  local count = tonumber(mending('HGET', key.open_counts, field)) or 0
  known[field], counts_as_read[field] = count, count
  return count
end})

after_batch(function()
  local words, zeros = {}, {}
  for field, count in pairs(open_counts) do
    if count ~= counts_as_read[field] and count == 0 then
      zeros[#zeros + 1] = field
    elseif count ~= counts_as_read[field] then
      words[#words + 1], words[#words + 2] = field, digits[count]
    end
  end
  if words[1] then
    redis.call('HSET', key.open_counts, unpack(words))
  end
  return zeros[1] and redis.call('HDEL', key.open_counts, unpack(zeros))
end)

-- Returns the fields of an agent's counts, and of its counts on a server. With a `user` they are that user's, and with
-- an empty one those of all the agent's users together.
local function counts_of(agent, server, user)
  local caller = (agent or '') .. (user and '\t' .. user or '')
  return {
    calls = 'calls\t' .. caller, bytes = 'bytes\t' .. caller, running = 'running\t' .. server .. '\t' .. caller,
    backlog = 'backlog\t' .. server .. (user and '\t' .. caller or ''),
  }
end

-- All the counts that a call is in, as a chain: `narrower` leads from its agent's to its agent's users' to its user's.
local function counts_for(agent, server, user)
  local fields = counts_of(agent, server)
  if user then
    fields.narrower, fields.of_user = counts_of(agent, server, ''), counts_of(agent, server, user)
    fields.narrower.narrower = fields.of_user
  end
  return fields
end

local function backlog(server)
  return open_counts['backlog\t' .. server]
end
