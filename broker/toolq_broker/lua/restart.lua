-- needs: record
-- Asks every worker that hosts a server for a fresh connection to it. Replies with how many were asked.

local function run(request)
  local asked = 0
  for _, lease in ipairs(redis.call('ZRANGE', key.leases, now, '+inf', 'BYSCORE')) do
    if redis.call('HEXISTS', key.reports .. lease, request.server) == 1 then
      tell_worker(lease, 'restart', request.server)
      asked = asked + 1
    end
  end
  return asked
end
