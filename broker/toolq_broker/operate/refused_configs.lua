-- Keeps the list of the processes that have refused a change to their config.
-- Given: remove? (an entry), and add? (an entry) with life_ms. With neither, it only reads.
-- Changes: removes the one entry, and adds or renews the other. An addition drops the entries that have run out.
-- Replies: nil after a change, and otherwise the entries that haven't run out.

local MOST_ENTRIES = 1000

local function run(request)
  local name = key.refused_configs
  if not request.add and not request.remove then
    return mending('ZRANGE', name, digits[now], '+inf', 'BYSCORE')
  elseif request.remove then
    mending('ZREM', name, request.remove)
  end
  if request.add then
    mending('ZREMRANGEBYSCORE', name, '-inf', digits[now])
    redis.call('ZADD', name, digits[now + request.life_ms], request.add)
    redis.call('ZREMRANGEBYRANK', name, '0', digits[-MOST_ENTRIES - 1])
    redis.call('PEXPIRE', name, digits[request.life_ms])
  end
end
