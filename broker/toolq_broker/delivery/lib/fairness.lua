-- Chooses whose calls go next. Within a class, each waiting agent has a share of the slots, by its weight. An agent
-- that is below its share goes before one that has reached it, so slow calls can't take every slot. Between equals the
-- lane that is due a turn goes first, which also shares out a rate, or a single slot, by weight.
-- The same rules then share out an agent's turns among its users, who all weigh the same.
-- needs: calls/lib/parking calls/lib/open_counts delivery/lib/user_room

-- How many lanes are weighed, beyond the number of calls wanted: in a queue, and in a bundle.
local SPARE_LANES, SPARE_USERS = 32, 16

-- A worker asks for all its servers in one batch, so the whole run has a bound. Stale ids and users' lanes count too.
local entries_left = 600

-- The slots of the lane's agent, or of one of its users, or with an empty `user` of all of them.
local function slots_of(lane, user)
  if lane.class == OPENING then
    return redis.call('SCARD', key.agent_sessions .. lane.server .. '\t' .. lane.agent .. (user and '\t' .. user or ''))
  end
  return open_counts[counts_of(lane.agent, lane.server, user).running]
end

local function slots_held(lane)
  if lane.is_bundled and not lane.user then
    return slots_of(lane) - slots_of(lane, '')
  end
  return slots_of(lane, lane.user)
end

-- Returns the first lanes of the first class that has any, and whether it parked some.
local function contenders(queue, first_class, last_class, wanted)
  local spare = room.full > 0 and 8 * SPARE_LANES or SPARE_LANES  -- bundles that are passed over stay in front
  local found, lanes, has_parked = first_lanes(queue, first_class, last_class, wanted + spare), {}, false
  for at = 1, #found, 2 do
    local server, _, class, agent, user = parse_lane(found[at])
    if lanes[1] and class ~= lanes[1].class then
      break
    elseif not server then
      redis.call('ZREM', queue, found[at])
    elseif is_agent_paused(agent) then
      park(queue, found[at])
      has_parked = true
    elseif not (user and has_no_room(found[at], class)) then
      lanes[#lanes + 1] = {
        name = found[at], turn = found[at + 1] + 0, server = server, class = class, agent = agent, given = user and 0,
      }
    end
  end
  return lanes, has_parked
end

-- 0 if one more call keeps the lane within its share, 1 if it only starts within it, and otherwise 2.
local function standing(lane)
  return lane.held + 1 <= lane.share + 1e-9 and 0 or lane.held < lane.share - 1e-9 and 1 or 2
end

local function next_lane(lanes)
  local best
  for _, lane in ipairs(lanes) do
    if lane.waiting ~= 0 and lane.room ~= 0
      and (not best or lane.standing < best.standing or lane.standing == best.standing and lane.turn < best.turn) then
      best = lane
    end
  end
  return best
end

local function share_out(queue, lanes, wanted)
  local slots, weights, ids, latest_turn = wanted, 0, {}, 0
  for _, lane in ipairs(lanes) do
    lane.held, lane.weight = slots_held(lane), lane.is_bundled and 1 or quota_of(lane.agent).weight
    slots, weights = slots + lane.held, weights + lane.weight
  end
  for _, lane in ipairs(lanes) do
    lane.share = slots * lane.weight / weights
    lane.standing = standing(lane)
  end
  local sources = {}
  while wanted > 0 do
    local lane = next_lane(lanes)
    if not lane then
      break
    end
    -- Nothing counts a bundle's calls. If it has fewer than it is given, the worker's take comes back for the rest.
    lane.waiting = lane.waiting or lane.given and math.huge or mending('LLEN', key.lane .. lane.name)
    if lane.waiting > 0 then
      if lane.given then
        lane.given = lane.given + 1
      else
        ids[#ids + 1], sources[#ids + 1] = redis.call('LPOP', key.lane .. lane.name), lane.name
      end
      wanted, latest_turn = wanted - 1, math.max(latest_turn, lane.turn)
      lane.waiting, lane.held, lane.turn = lane.waiting - 1, lane.held + 1, lane.turn + math.ceil(STRIDE / lane.weight)
      lane.standing, lane.room = standing(lane), lane.room and lane.room - 1
    end
  end
  for _, lane in ipairs(lanes) do
    if lane.waiting == 0 then
      redis.call('ZREM', queue, lane.name)
    elseif lane.waiting or lane.turn < latest_turn then
      -- A lane that was passed over for holding many slots saves up no turns meanwhile.
      redis.call('ZADD', queue, digits[math.max(lane.turn, latest_turn)], lane.name)
    end
  end
  return ids, sources
end

-- Returns ids from these lanes of a queue or a bundle, and the lane of each. A bundle among them is only `given` turns.
local function pop_from(queue, lanes, wanted)
  local lane = lanes[1]
  if lanes[2] or not lane then
    return share_out(queue, lanes, wanted)
  elseif lane.given then
    lane.given = wanted
    return {}, {}
  end
  local name = lane.name
  wanted = math.min(wanted, lane.room or wanted)
  local ids = mending('LPOP', key.lane .. name, digits[wanted]) or {}
  if #ids < wanted or redis.call('EXISTS', key.lane .. name) == 0 then
    redis.call('ZREM', queue, name)
  end
  local sources = {}
  for at = 1, #ids do
    sources[at] = name
  end
  return ids, sources
end

-- Shares out the turns that a bundle was given among its lanes, and adds to `ids` and `sources`.
local function pop_from_bundle(queue, bundle, ids, sources)
  local name, lanes = key.bundle .. bundle.name, lanes_with_room(bundle.name, bundle.class, bundle.given + SPARE_USERS)
  for _, lane in ipairs(lanes) do
    lane.server, lane.class, lane.agent, lane.is_bundled = bundle.server, bundle.class, bundle.agent, true
  end
  entries_left = entries_left - #lanes / 4
  local own_ids, own_sources = pop_from(name, lanes, bundle.given)
  for at, id in ipairs(own_ids) do
    ids[#ids + 1], sources[#ids + 1] = id, own_sources[at]
    if room.slots then
      use_room(own_sources[at])
    end
  end
  if redis.call('EXISTS', name) == 0 then
    redis.call('ZREM', queue, bundle.name)
  end
end

-- Takes up to `wanted` ids out of a queue's lanes. Returns them and the lane of each, or nil if no lane has any.
local function pop_fairly(queue, first_class, last_class, wanted)
  local lanes, has_parked = contenders(queue, first_class, last_class, wanted)
  if not lanes[1] then
    return has_parked and {} or nil
  end
  local ids, sources = pop_from(queue, lanes, wanted)
  for at = 1, #lanes do
    if (lanes[at].given or 0) > 0 then
      pop_from_bundle(queue, lanes[at], ids, sources)
    end
  end
  return ids, sources
end
