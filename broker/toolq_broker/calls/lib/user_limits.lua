-- An agent's `perUser` limits. Only a call that has a user comes here.
-- needs: calls/lib/policy calls/lib/rate storage/lib/usage

-- Callers choose their users' names, so the windows have a share of the budget. This is what a small one takes.
local WINDOW_BYTES, WINDOWS_SHARE = 800, 0.1

local function user_quota_of(agent)
  local name = quota_of(agent).falls_under_default and 'default' or agent or ''
  return parse_quota(policy('user-quota ' .. name))
end

local function user_window(quota, agent, user)
  return key.user_rate .. digits[quota.span_ms] .. ':' .. (agent or '') .. '\t' .. user
end

local function has_room_for_a_window()
  local most = math.ceil(retention().max_bytes * WINDOWS_SHARE / WINDOW_BYTES)
  return window_capacity(key.user_rates, most, 1000) > 0
end

-- If the user's rate has no room for another call, returns a message and the milliseconds to wait.
local function user_rate_excess(quota, agent, user)
  if quota.count == 0 then
    return
  end
  local remaining, wait_ms = window_capacity(user_window(quota, agent, user), quota.count, quota.span_ms)
  if wait_ms then
    return "The user '" .. user .. "' has made " .. quota.count .. ' calls in ' .. quota.span_ms / 1000
      .. " s, which is the agent's perUser.rate.", wait_ms
  elseif remaining == quota.count and not has_room_for_a_window() then
    return 'So many users are counted against a perUser.rate that they fill their share of retention.maxBytes.', 1000
  end
end

local function charge_user(quota, agent, user, id)
  if quota.count > 0 then
    local window = user_window(quota, agent, user)
    enter_window(now + quota.span_ms, window, id, 0)
    redis.call('ZADD', key.user_rates, digits[now + quota.span_ms], window)
    -- Agents' spans differ, so the latest entry may not be the last to end.
    redis.call('PEXPIREAT', key.user_rates, redis.call('ZRANGE', key.user_rates, -1, -1, 'WITHSCORES')[2])
    remeasure(key.user_rates)
  end
end
