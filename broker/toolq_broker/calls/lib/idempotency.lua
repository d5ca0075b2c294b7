-- Idempotency keys. Each is a field of one hash: the key's digest, to its call's fingerprint, the call's id, a tab and
-- a mark of its server. By the mark, a restore finds the key's partition. A key from format 1 may have none.

local FINGERPRINT_LENGTH = 8
local key_changes = {}

-- Returns the id and the fingerprint of the call that has a key, if any.
local function read_key(digest)
  local held = key_changes[digest]
  if held == nil then
    held = redis.call('HGET', key.keys, digest)
  end
  if held then
    return held:match('[^\t]*', FINGERPRINT_LENGTH + 1), held:sub(1, FINGERPRINT_LENGTH)
  end
end

-- Two partitions may have one key, each for a call to another server. If a restore joins them, the second call's key
-- gets this name.
local function second_key(digest, fingerprint)
  return digest .. fingerprint
end

local function key_value(fingerprint, id, server)
  return fingerprint .. id .. (server and '\t' .. redis.sha1hex(server):sub(1, 4) or '')
end

-- With no value, the key is released.
local function write_key(digest, value)
  key_changes[digest] = value or false
end

after_batch(function()
  local words = {}
  for digest, value in pairs(key_changes) do
    if value then
      words[#words + 1] = digest
      words[#words + 1] = value
    else
      redis.call('HDEL', key.keys, digest)
    end
  end
  return words[1] and redis.call('HSET', key.keys, unpack(words))
end)
