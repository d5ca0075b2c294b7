-- On a server that has a connection for each user, a worker's free slots aren't free for every user. A take passes over
-- the lanes of those who have no room, so their backlog stays in order, and goes to whichever worker first has some.
-- needs: calls/lib/lanes

-- For the take at hand: the calls that any user may get, what is left of that by user, and how many users have none.
local room = {}

local function limit_users(slots, full_users)
  room = {slots = slots, left = {}, full = #full_users}
  for _, user in ipairs(full_users) do
    room.left[user] = 0
  end
end

-- A session's call has a connection of its own.
local function room_for(user, class)
  return user and class < OPENING and room.slots and (room.left[user] or room.slots) or math.huge
end

local function use_room(lane)
  local _, _, class, _, user = parse_lane(lane)
  local left = room_for(user, class) - 1
  if left < math.huge then
    room.left[user], room.full = left, room.full + (left == 0 and 1 or 0)
  end
end

-- Returns up to `count` of a bundle's first lanes whose users have room.
local function lanes_with_room(bundle, class, count)
  local found, lanes = mending('ZRANGE', key.bundle .. bundle, '0', digits[count + room.full - 1], 'WITHSCORES'), {}
  for at = 1, #found, 2 do
    local user = #found[at] > #bundle and found[at]:sub(#bundle + 1)
    if room_for(user, class) <= 0 then
      room.has_passed_over = true
    elseif #lanes < count then
      lanes[#lanes + 1] = {name = found[at], turn = found[at + 1] + 0, user = user, room = room_for(user, class)}
    end
  end
  return lanes, #found > 0
end

local function has_no_room(bundle, class)
  if room.full == 0 then
    return false
  end
  local lanes, exists = lanes_with_room(bundle, class, 1)
  return exists and not lanes[1]
end
