-- A paused agent's lanes are parked: taken out of their queues, so that they hold up nobody, with their calls in order.
-- A bundle is parked whole.
-- needs: calls/lib/lanes calls/lib/open_counts storage/lib/usage

local PARKED_AT_ONCE = 200

local function park(queue, lane)
  mending('ZADD', key.parked, '0', lane)
  redis.call('ZREM', queue, lane)
end

local function parked_lanes(server)
  local first, last = '[' .. server .. '\t', '(' .. server .. '\n'
  return mending('ZRANGE', key.parked, first, last, 'BYLEX', 'LIMIT', 0, PARKED_AT_ONCE)
end

-- A bundle may have any number of lanes, so its users' calls are read from the counts.
local function count_parked(server)
  local sum, userless_lanes, agents = 0, {}, {}
  for _, lane in ipairs(parked_lanes(server)) do
    local _, _, _, agent, user = parse_lane(lane)
    local userless = user and lane:sub(1, -2) or lane
    if not userless_lanes[userless] then
      sum, userless_lanes[userless] = sum + redis.call('LLEN', key.lane .. userless), true
    end
    if user and not agents[agent] then
      sum, agents[agent] = sum + open_counts[counts_of(agent, server, '').backlog], true
    end
  end
  return sum
end

-- After a resume, or a change of policy that may have taken an agent out from under `default`.
local function start_unparking()
  usage().unparked_up_to = '-'
end

-- Checks some of the parked lanes, and puts back those whose agent may run. Returns whether there are more to check.
local function unpark()
  local start = usage().unparked_up_to
  local lanes = start ~= 0 and mending('ZRANGE', key.parked, start, '+', 'BYLEX', 'LIMIT', 0, PARKED_AT_ONCE) or {}
  for _, lane in ipairs(lanes) do
    if not is_agent_paused(select(4, parse_lane(lane))) then
      redis.call('ZREM', key.parked, lane)
      join_queue(lane)
    end
  end
  usage().unparked_up_to = #lanes == PARKED_AT_ONCE and '(' .. lanes[#lanes] or nil
  return #lanes == PARKED_AT_ONCE
end
