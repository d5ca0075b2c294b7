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

-- Returns the fields of an agent's counts, and of its counts on a server.
local function counts_of(agent, server)
  agent, server = agent or '', server or ''
  return {
    calls = 'calls\t' .. agent, bytes = 'bytes\t' .. agent, backlog = 'backlog\t' .. server,
    running = 'running\t' .. server .. '\t' .. agent,
  }
end

-- The same for one user of the agent or, if `user` is empty, for all its users together.
local function counts_of_user(agent, server, user)
  local caller = (agent or '') .. '\t' .. user
  return {
    calls = 'calls\t' .. caller, bytes = 'bytes\t' .. caller, backlog = 'backlog\t' .. server .. '\t' .. caller,
    running = 'running\t' .. server .. '\t' .. caller,
  }
end

-- All the counts that a call is in, as a chain: `narrower` leads from its agent's to its agent's users' to its user's.
local function counts_for(agent, server, user)
  local fields = counts_of(agent, server)
  if user then
    fields.narrower, fields.of_user = counts_of_user(agent, server, ''), counts_of_user(agent, server, user)
    fields.narrower.narrower = fields.of_user
  end
  return fields
end

local function backlog(server)
  return open_counts['backlog\t' .. server]
end
