-- Rules for every script: time comes from Redis, payloads are never decoded, checks come before writes
-- (a script doesn't roll back), and a request that is sent twice does no harm.

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local last_steps = {}
local function after_batch(step)
  last_steps[#last_steps + 1] = step
end

local function read_hash(name, fields)
  local values, hash = redis.call('HMGET', name, unpack(fields)), {}
  for index, field in ipairs(fields) do
    hash[field] = values[index] or nil
  end
  return hash
end

local function emit(kind, ...)
  redis.call('XADD', key.events, 'MAXLEN', '~', '20000', '*', 'type', kind, ...)
end
