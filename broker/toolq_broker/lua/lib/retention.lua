-- What stored calls cost, and when they go.

local RECORD_BYTES, KEY_BYTES = 1000, 350

local settings
local function retention(name)
  settings = settings or read_hash(key.retention, {
    'results_ms', 'keys_ms', 'interrupted_ms', 'audit_entries', 'max_bytes',
  })
  return tonumber(settings[name] or DEFAULT_RETENTION[name])
end

local function count_bytes(kind, change)
  return redis.call('HINCRBY', key.bytes, kind, change)
end

local function unevictable_bytes()
  return (redis.call('HGET', key.bytes, 'open') or 0) + redis.call('ZCARD', key.keys) * KEY_BYTES
end

local function forget(entry)
  local size, id = entry:match('^(%d+) (.*)$')
  redis.call('ZREM', key.finished, entry)
  redis.call('ZREM', key.ended, entry)
  redis.call('UNLINK', key.call .. id, key.outcome .. id)
  return count_bytes('finished', -size)
end

local function make_room(finished_bytes)
  local allowed = retention('max_bytes') - unevictable_bytes()
  while finished_bytes > allowed do
    local oldest = redis.call('ZRANGE', key.ended, 0, 0)[1]
    if not oldest then
      return
    end
    local created = tonumber(redis.call('HGET', key.call .. oldest:match(' (.*)$'), 'created') or 0)
    if created > tonumber(redis.call('HGET', key.bytes, 'evicted_until') or 0) then
      redis.call('HSET', key.bytes, 'evicted_until', created)
    end
    finished_bytes = forget(oldest)
  end
end

-- Starts the clock on a final call. `size` is what it holds now; `call.size` is what it held while open.
local function retire(call, size)
  local keep = retention(call.state == 'interrupted' and 'interrupted_ms' or 'results_ms')
  if call.key and call.attempt > 0 then
    keep = math.max(keep, retention('keys_ms'))
  end
  count_bytes('open', -call.size)
  make_room(count_bytes('finished', size))
  redis.call('ZADD', key.finished, now + keep, size .. ' ' .. call.id)
  redis.call('ZADD', key.ended, now, size .. ' ' .. call.id)
  redis.call('PEXPIRE', key.call .. call.id, keep)
  redis.call('PEXPIRE', key.outcome .. call.id, keep)
end
