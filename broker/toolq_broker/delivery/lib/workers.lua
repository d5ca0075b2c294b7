-- Whether a worker lives, and sending it commands.

-- A lease is dead as soon as it expires, even if recovery hasn't yet ended it.
local live_leases = {}
local function is_live(lease)
  if live_leases[lease] == nil then
    live_leases[lease] = tonumber(redis.call('ZSCORE', key.leases, lease) or 0) > now
  end
  return live_leases[lease]
end

-- A lease's id is its worker's inbox, a dot, and a count.
local function inbox_of(lease)
  return lease:match('^%x*')
end

local function tell_worker(lease, command, subject)
  return publish(key.inbox_channel .. inbox_of(lease), command .. '\n' .. subject)
end

-- Returns how many workers host the server, and how many of them were listening.
local function tell_hosts(server, command, subject)
  local hosts, told = 0, 0
  for _, lease in ipairs(redis.call('ZRANGE', key.leases, now, '+inf', 'BYSCORE')) do
    if redis.call('HEXISTS', key.reports .. lease, server) == 1 then
      hosts, told = hosts + 1, told + math.min(1, tell_worker(lease, command, subject or server))
    end
  end
  return hosts, told
end

local function takes_calls(lease, server)
  return redis.call('HEXISTS', key.capacity .. server, lease) == 1
end

-- Offers a worker's free slot for a hand-over, if it still takes this server's calls. `stamp` identifies its policy.
local function stand_by(lease, server, stamp)
  if takes_calls(lease, server) then
    redis.call('HSET', key.standby .. server, lease, stamp)
  end
end
