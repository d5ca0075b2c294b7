-- needs: queue
-- A tool list is stored once, by its digest, for as long as a report or the manifest uses it.

local function swap_tool_list(user, old, new)
  if old == new then
    return
  end
  if new then
    redis.call('SADD', key.tool_list_users .. new, user)
  end
  if old then
    redis.call('SREM', key.tool_list_users .. old, user)
    if redis.call('EXISTS', key.tool_list_users .. old) == 0 then
      redis.call('UNLINK', key.tool_list .. old)
    end
  end
end

local function return_routed(lease, server)
  while redis.call('LMOVE', routed_list(lease, server), queue_list(server), 'LEFT', 'RIGHT') do
  end
end

local function withdraw_report(lease, server)
  return_routed(lease, server)
  swap_tool_list(lease .. ':' .. server, redis.call('HGET', key.digests .. lease, server) or nil, nil)
  redis.call('HDEL', key.digests .. lease, server)
  redis.call('HDEL', key.reports .. lease, server)
  redis.call('PUBLISH', key.reports_channel, '')
end
