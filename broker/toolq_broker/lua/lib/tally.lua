-- Counters in hashes. What a batch adds up is written once, at its end, and a counter at zero is no field.

local changes, stored = {}, {}

local function tally(name, field, change)
  local hash = changes[name]
  if not hash then
    hash = {}
    changes[name] = hash
  end
  hash[field] = (hash[field] or 0) + change
end

local function tallied(name, field)
  local place = name .. field
  stored[place] = stored[place] or tonumber(redis.call('HGET', name, field) or 0)
  return stored[place] + (changes[name] and changes[name][field] or 0)
end

after_batch(function()
  for name, hash in pairs(changes) do
    for field, change in pairs(hash) do
      if change ~= 0 and redis.call('HINCRBY', name, field, change) == 0 then
        redis.call('HDEL', name, field)
      end
    end
  end
end)
