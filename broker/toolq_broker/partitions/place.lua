-- Places a server on a partition, for good.
-- Given: count (of partitions, if the fleet has none yet); and to place one: server, shards (which shard has the home,
--   and then each partition), wanted? (where the sender last knew it) and is_stray? (no config or worker names it).
-- Changes: the number of partitions and the server's place, unless they are set. A stray may turn out to be a server.
-- Replies: the number of partitions; or with a server its partition, or nil if there is no room for another server.
-- needs: storage/lib/measuring

-- Strays leave room for servers.
local MOST_SERVERS, MOST_WITH_STRAYS = 10000, 5000

-- Strays aren't counted.
local servers_on

-- The partition with the fewest servers, on the shard with the fewest. The home counts as half a server.
-- Each partition in use takes a share of the budget, so a stray joins one that has a server.
local function emptiest(shards, is_stray)
  local on_shard, best, least = setmetatable({[shards[1]] = 0.5}, ZERO_BY_DEFAULT), 0, math.huge
  local must_share = is_stray and next(servers_on)
  for partition = 0, #shards - 2 do
    on_shard[shards[partition + 2]] = on_shard[shards[partition + 2]] + servers_on[partition]
  end
  for partition = 0, #shards - 2 do
    local load = on_shard[shards[partition + 2]] * MOST_SERVERS * 2 + servers_on[partition]
    if load < least and not (must_share and servers_on[partition] == 0) then
      best, least = partition, load
    end
  end
  return best
end

local function count_servers()
  local counts = setmetatable({}, ZERO_BY_DEFAULT)
  for _, place in ipairs(redis.call('HVALS', key.placements)) do
    if tonumber(place) then
      counts[place + 0] = counts[place + 0] + 1
    end
  end
  return counts
end

local function run(request)
  redis.call('SET', key.partitions, digits[request.count], 'NX')
  local count = tonumber(redis.call('GET', key.partitions))
  if not request.server then
    return count
  end
  local is_stray, placed = request.is_stray, redis.call('HGET', key.placements, request.server)
  local partition = placed and tonumber(placed:match('%d+'))
  if placed and (is_stray or tonumber(placed)) then
    return partition
  elseif not placed and redis.call('HLEN', key.placements) >= (is_stray and MOST_WITH_STRAYS or MOST_SERVERS) then
    return
  end
  servers_on = servers_on or count_servers()
  partition = partition or (request.wanted or emptiest(request.shards, is_stray)) % count
  if not is_stray then
    servers_on[partition] = servers_on[partition] + 1
  end
  redis.call('HSET', key.placements, request.server, digits[partition] .. (is_stray and ' stray' or ''))
  remeasure(key.placements)
  return partition
end
