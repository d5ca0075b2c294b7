-- Fails some of the calls that wait for a server which is disabled, is removed or needs a login.
-- Given: server, code, message.
-- Changes: settles up to AT_ONCE calls from the front of one lane of the server's shared queue.
-- Replies: 1 if there may be more, else 0.
-- needs: calls/lib/settle

local AT_ONCE = 150

local function run(request)
  local first = first_lanes(queue_key(request.server), 0, OPENING, 1)[1]
  if not first then
    return 0
  end
  local lane = lanes_in(first, 1)[1] or first
  local ids = mending('LPOP', key.lane .. lane, AT_ONCE) or {}
  fetch(ids)
  for _, id in ipairs(ids) do
    handle_or_report(id, function(call)
      if footprints[id].lane == lane then
        footprints[id].lane = nil
        fail(call, request.code, request.message)
      end
    end)
  end
  drop_if_empty(lane)
  return 1
end
