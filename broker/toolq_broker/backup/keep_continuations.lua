-- Has calls keep their continuations once those are sent. Unlike SET, a script may do this on a full Redis.
-- Given: life_ms.
-- Changes: sets the mark that maintenance/outbox_sent looks for.
-- Replies: the time.

local function run(request)
  redis.call('SET', key.backing_up, '1', 'PX', request.life_ms)
  return now
end
