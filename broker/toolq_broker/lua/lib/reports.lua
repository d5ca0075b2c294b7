-- needs: queue content

local function return_routed(lease, server)
  while redis.call('LMOVE', routed_list(lease, server), queue_list(server), 'LEFT', 'RIGHT') do
  end
end

local function withdraw_report(lease, server)
  return_routed(lease, server)
  swap_content(lease .. ':' .. server, redis.call('HGET', key.digests .. lease, server) or nil, nil)
  redis.call('HDEL', key.digests .. lease, server)
  redis.call('HDEL', key.reports .. lease, server)
  redis.call('PUBLISH', key.reports_channel, '')
end
