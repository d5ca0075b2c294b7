-- Rate limits. Each is a sliding window: a sorted set of calls, scored by when each stops counting. Unlike a token
-- bucket, a window never lets more than its count through in any one span.
-- needs: storage/lib/measuring

-- Returns how many more calls fit now and, if none does, the milliseconds until one may.
local function window_capacity(name, count, span_ms)
  local past = redis.call('ZCOUNT', name, '-inf', digits[now])
  local remaining = count - redis.call('ZCARD', name) + past
  if past > 0 then
    redis.call('ZREMRANGEBYRANK', name, '0', digits[math.min(past, 500) - 1])
  end
  if remaining > 0 then
    return remaining
  end
  return 0, math.min(span_ms, redis.call('ZRANGE', name, -count, -count, 'WITHSCORES')[2] - now)
end

local window_lives = {}
local function enter_window(counts_until, name, id, spare_ms)
  redis.call('ZADD', name, digits[counts_until], id)
  if counts_until > (window_lives[name] or 0) then
    window_lives[name] = counts_until
    -- The spare time covers an earlier call whose place is reserved for longer.
    redis.call('PEXPIREAT', name, digits[counts_until + (spare_ms or 600000)])
    remeasure(name)
  end
end

-- The span is part of the name, so a server whose rate gets another span starts with an empty window.
local function rate_window(call_or_request)
  return key.server_rate .. digits[call_or_request.rate_ms] .. ':' .. call_or_request.server
end

-- Returns the server's window and the call's member in it. Each delivery of a call counts separately.
local function rate_entry(call)
  return rate_window(call), digits[call.deliveries] .. ' ' .. call.id
end

-- For a call that leaves its worker. If it was never claimed then it wasn't sent, so it stops counting.
local function release_rate(call)
  if call.rate_ms and call.state == 'queued' then
    redis.call('ZREM', rate_entry(call))
  end
  call.rate_ms = nil
end
