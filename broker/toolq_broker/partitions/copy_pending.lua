-- Replaces the home's copy of a partition's counts of open calls.
-- Given: partition, counts (each field of `open_counts`, followed by its value).
-- Changes: that copy.
-- Replies: nil.
-- needs: storage/lib/measuring

local function run(request)
  local name = key.pending_copy .. digits[request.partition]
  local was_there = redis.call('DEL', name) == 1
  if request.counts[1] then
    redis.call('HSET', name, unpack(request.counts))
  end
  if was_there or request.counts[1] then
    remeasure(name)
  end
end
