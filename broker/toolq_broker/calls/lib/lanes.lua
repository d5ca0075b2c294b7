-- Where queued calls wait. A lane is a list of the ids of one agent's calls to one server, in one class. A queue is a
-- sorted set of the lanes that have calls, by class and then by when each is next due a turn.
-- A server has a queue that all its workers share, and one for each worker, of the calls that only it can run.
-- Each of an agent's users has lanes of its own. These wait in the agent's bundle, a sorted set like a queue, and only
-- the bundle is in the queue. So the agent has one turn there, however many users it has. While the bundle is in the
-- queue, the agent's lane for calls with no user is in the bundle too.
-- The id of a call that has left its lane is harmless there: whoever finds it drops it.
-- needs: calls/lib/policy delivery/lib/workers

-- The classes 0 to 3 are the priorities. OPENING has the first call of each session that no worker hosts yet. The
-- last two are in a worker's own queue: the next call of each session that it hosts, and calls for its newer tools.
local OPENING, READY, ROUTED = 4, 5, 6
-- A lane's score is its class times CLASS_SPAN, plus its turn. Each call that it gives adds STRIDE over its weight.
local CLASS_SPAN, STRIDE = 1e15, 10000

local function lane_name(call, class, host)
  return call.server .. '\t' .. (host or '') .. '\t' .. digits[class] .. '\t' .. (call.agent or '')
    .. (call.user and '\t' .. call.user or '')
end

local function queue_key(server, host)
  return key.queue .. server .. (host and '\t' .. host or '')
end

-- Returns the lane's server, its worker's lease or nil, its class, its agent, and its user or nil. A bundle is named
-- like a lane whose user is empty.
local function parse_lane(lane)
  local server, host, class, agent, tab, user = lane:match('^([^\t]*)\t([^\t]*)\t(%d)\t([^\t]*)(\t?)(.*)$')
  return server, host ~= '' and host or nil, tonumber(class), agent, tab ~= '' and user or nil
end

local function bundle_of(lane, user)
  return user and lane:sub(1, #lane - #user) or lane .. '\t'
end

-- Returns the first lanes of a bundle. Of a lane, it returns that lane.
local function lanes_in(member, count)
  return select(5, parse_lane(member)) == '' and mending('ZRANGE', key.bundle .. member, 0, count - 1) or {member}
end

local classes = setmetatable({}, {__index = function(known, lane)
  known[lane] = select(3, parse_lane(lane))
  return known[lane]
end})

local function stride_of(agent)
  return math.ceil(STRIDE / quota_of(agent).weight)
end

-- Returns the first lanes of a queue in a range of classes, each followed by its score.
local function first_lanes(queue, first_class, last_class, count)
  local low, high = digits[first_class * CLASS_SPAN], digits[(last_class + 1) * CLASS_SPAN - 1]
  return mending('ZRANGE', queue, low, high, 'BYSCORE', 'LIMIT', '0', digits[count], 'WITHSCORES')
end

-- A lane joins a bundle at the back, so users who make one call each are served in the order in which they came.
local function join_bundle(bundle, lane)
  local last = mending('ZRANGE', key.bundle .. bundle, '-1', '-1', 'WITHSCORES')[2]
  redis.call('ZADD', key.bundle .. bundle, 'NX', digits[last and last + 1 or 0], lane)
end

-- A lane joins one stride behind the first. So an agent neither saves up turns while it is idle, nor jumps the queue
-- by letting its lane run empty.
local function join_queue(lane)
  local server, host, class, agent, user = parse_lane(lane)
  local queue, bundle = queue_key(server, host), bundle_of(lane, user)
  local userless = user and bundle:sub(1, -2) or lane
  local turns = mending('ZMSCORE', queue, userless, bundle)
  if user and turns[1] then  -- the bundle takes that lane's place
    join_bundle(bundle, userless)
    redis.call('ZADD', queue, turns[1], bundle)
    redis.call('ZREM', queue, userless)
  elseif not turns[1] and not turns[2] then
    local first = first_lanes(queue, class, class, 1)[2]
    redis.call('ZADD', queue, digits[first and first + stride_of(agent) or class * CLASS_SPAN], user and bundle or lane)
  end
  if (user or turns[2]) and lane ~= bundle then
    join_bundle(bundle, lane)
  end
  if host then
    tell_worker(host, 'take', server)
  end
end

local function drop_if_empty(lane)
  if redis.call('EXISTS', key.lane .. lane) == 0 then
    local server, host, _, _, user = parse_lane(lane)
    local bundle = bundle_of(lane, user)
    mending('ZREM', key.bundle .. bundle, lane)
    local emptied = redis.call('EXISTS', key.bundle .. bundle) == 0 and bundle or lane
    mending('ZREM', queue_key(server, host), lane, emptied)
    mending('ZREM', key.parked, lane, emptied)
  end
end

local joining, returning, leaving = {}, {}, {}

-- A call that a worker has had before goes back to the front.
local function enter_lane(lane, call)
  local lanes = call.deliveries and returning or joining
  local entries = lanes[lane] or {}
  lanes[lane], entries[#entries + 1] = entries, call.deliveries and {id = call.id, created = call.created} or call.id
end

local function leave_lane(lane, id)
  leaving[#leaving + 1] = {lane, id}
end

-- Searching a long list would stall Redis, so an id deep inside is left for maintenance/mend.
local function remove_from_lane(lane, id)
  local list = key.lane .. lane
  if mending('LPOS', list, id, 'MAXLEN', '512') then
    redis.call('LREM', list, '1', id)
  elseif redis.call('LPOS', list, id, 'RANK', '-1', 'MAXLEN', '512') then
    redis.call('LREM', list, '-1', id)
  elseif redis.call('LLEN', list) > 1024 then
    mending('SADD', key.littered, lane)
  end
  drop_if_empty(lane)
end

after_batch(function()
  for lane, calls in pairs(returning) do
    table.sort(calls, function(one, other) return one.created > other.created end)
    for _, call in ipairs(calls) do
      mending('LPUSH', key.lane .. lane, call.id)
    end
    join_queue(lane)
  end
  for lane, ids in pairs(joining) do
    mending('RPUSH', key.lane .. lane, unpack(ids))
    join_queue(lane)
  end
  for _, entry in ipairs(leaving) do
    remove_from_lane(entry[1], entry[2])
  end
end)

-- Decides where a queued call waits. Saving the call puts it there.
local function place(call)
  if call.session then
    local host = redis.call('HGET', key.session .. call.session, 'lease')
    call.lane = lane_name(call, host and READY or OPENING, host)
  else
    call.lane = lane_name(call, call.priority and math.floor(call.priority / 3) or 0)
  end
end

local function inlets(server)
  local first = key.inlet .. server
  local stem = first .. PRIORITY_SEPARATOR
  return first, stem .. '3', stem .. '6', stem .. '9'
end
