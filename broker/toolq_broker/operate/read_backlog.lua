-- Measures a server's queue.
-- Given: server.
-- Changes: nothing.
-- Replies: {calls and Celery messages waiting, the age in ms of the oldest call at the front of a lane, 1 if the server
--   is paused or else 0}.
-- needs: calls/lib/record calls/lib/parking

-- A status asks about every server in one batch.
local lanes_left = 1000

local function run(request)
  local server, oldest = request.server, now
  local waiting, lanes = backlog(server), {}
  if waiting > 0 and lanes_left > 0 then
    lanes = parked_lanes(server)
    for _, lane in ipairs(mending('ZRANGE', queue_key(server), 0, 99)) do
      lanes[#lanes + 1] = lane
    end
  end
  for _, member in ipairs(lanes) do
    for _, lane in ipairs(lanes_in(member, math.max(1, math.min(100, lanes_left)))) do
      local id = mending('LINDEX', key.lane .. lane, '0')
      local call = id and load(id)
      oldest, lanes_left = call and call.lane and math.min(oldest, call.created) or oldest, lanes_left - 1
    end
  end
  for _, inlet in ipairs({inlets(server)}) do
    waiting = waiting + (tonumber(redis.pcall('LLEN', inlet)) or 0)
  end
  return {waiting, now - oldest, is_server_paused(server) and 1 or 0}
end
