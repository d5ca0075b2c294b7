-- Counts a call against its agent's and its user's rates in the home, before its submit; or takes that back.
-- Given: id, agent?, user?, refund?.
-- Changes: both windows, or neither.
-- Replies: nil if the call fits; or else {the milliseconds until one may, a message if the limit is the user's}.
-- needs: calls/lib/user_limits

local function run(request)
  local id, agent, user = request.id, request.agent, request.user
  local quota, own = quota_of(agent), user and limits_of_user(agent, user)
  local window = key.agent_rate .. digits[quota.span_ms] .. ':' .. (agent or '')
  if request.refund then
    redis.call('ZREM', window, id)
    if user then
      redis.call('ZREM', own.window, id)
    end
    return
  end
  -- A call that is in a window already was sent twice.
  local is_users_due = user and not redis.call('ZSCORE', own.window, id)
  if is_users_due then
    local message, wait_ms = own.rate_excess()
    if message then
      return {math.max(1, wait_ms), message}
    end
  end
  if quota.count > 0 and not redis.call('ZSCORE', window, id) then
    local _, wait_ms = window_capacity(window, quota.count, quota.span_ms)
    if wait_ms then
      return {math.max(1, wait_ms)}
    end
    enter_window(now + quota.span_ms, window, id)
  end
  if is_users_due then
    own.charge(id)
  end
end
