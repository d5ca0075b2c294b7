-- Counts a call against its agent's and its user's rates in the home, before it is submitted to a partition, or takes
-- that back.
-- Given: id, agent?, user?, refund?.
-- Changes: both windows, or neither.
-- Replies: nil if the call fits; or else {the milliseconds until one may, a message if the limit is the user's}.
-- needs: calls/lib/user_limits

local function run(request)
  local id, agent, user = request.id, request.agent, request.user
  local quota, user_quota = quota_of(agent), user and user_quota_of(agent)
  local window = key.agent_rate .. digits[quota.span_ms] .. ':' .. (agent or '')
  local own_window = user and user_window(user_quota, agent, user)
  if request.refund then
    redis.call('ZREM', window, id)
    if user then
      redis.call('ZREM', own_window, id)
    end
    return
  end
  -- A call that is in a window already was sent twice.
  local is_users_due = user and not redis.call('ZSCORE', own_window, id)
  if is_users_due then
    local message, wait_ms = user_rate_excess(user_quota, agent, user)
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
    charge_user(user_quota, agent, user, id)
  end
end
