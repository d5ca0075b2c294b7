-- Tells the clients that wait for a call of its progress and its end. Each client gets one message for a whole batch.

local news = {}

-- `message` is a result's outcome or its size, empty if the call failed, or `!` and an update if the call goes on.
local function tell_waiters(waiters, id, message)
  if waiters then
    local list = news[waiters] or {}
    local length = #list
    news[waiters], list[length + 1], list[length + 2] = list, id, message
  end
end

at_the_end(function()
  for waiters, list in pairs(news) do
    local message = table.concat(list, '\0')
    for channel in waiters:gmatch('%S+') do
      publish(key.client_channel .. channel, message)
    end
  end
end)

-- Returns whether it changed the call. If the list is full, the client that came first, which has most likely gone,
-- makes room. If it hasn't gone, it still learns of the end, as it also asks.
local function add_waiter(call, channel)
  local waiters = call.waiters or ''
  if not waiters:find(channel, 1, true) then
    waiters = #waiters < 1024 and waiters or waiters:gsub('^%S+ ', '')
    call.waiters = call.waiters and waiters .. ' ' .. channel or channel
    return true
  end
end
