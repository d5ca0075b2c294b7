-- An agent's `perUser` limits.
-- needs: calls/lib/policy calls/lib/rate storage/lib/usage

-- Returns the name of one user's `window`, and the functions that apply their limits.
-- These are nested, because Lua makes each top-level function anew in every run, even one with no user's call.
local function limits_of_user(agent, user)
  -- Callers choose their users' names, so the windows have a share of the budget. This is what a small one takes.
  local WINDOW_BYTES, WINDOWS_SHARE = 800, 0.1

  local name = quota_of(agent).falls_under_default and 'default' or agent or ''
  local pending, count, span_ms = (policy('user-quota ' .. name) or '0 0 0'):match('(%d+) (%d+) (%d+)')
  local window = key.user_rate .. span_ms .. ':' .. (agent or '') .. '\t' .. user
  local limits = {window = window}
  pending, count, span_ms = pending + 0, count + 0, span_ms + 0

  -- If the rate has no room for another call, returns a message and the milliseconds to wait.
  function limits.rate_excess()
    if count == 0 then
      return
    end
    local remaining, wait_ms = window_capacity(window, count, span_ms)
    local most_windows = math.ceil(retention().max_bytes * WINDOWS_SHARE / WINDOW_BYTES)
    if wait_ms then
      return "The user '" .. user .. "' has made " .. count .. ' calls in ' .. span_ms / 1000
        .. " s, which is the agent's perUser.rate.", wait_ms
    elseif remaining == count and window_capacity(key.user_rates, most_windows, 1000) == 0 then
      return 'So many users are counted against a perUser.rate that they fill their share of retention.maxBytes.', 1000
    end
  end

  -- The same for both limits. The request is one for calls/lib/admit.
  function limits.excess(open_calls, request)
    if pending > 0 and open_calls + (request.user_pending_elsewhere or 0) >= pending
      and not (request.step and request.step.is_only_one) then
      return "The user '" .. user .. "' has " .. pending
        .. " open calls, which is the agent's perUser.maxPending.", 1000
    elseif request.user_rate_refusal then
      return unpack(request.user_rate_refusal)
    elseif not request.is_prepaid then
      return limits.rate_excess()
    end
  end

  function limits.charge(id)
    if count > 0 then
      enter_window(now + span_ms, window, id, 0)
      redis.call('ZADD', key.user_rates, digits[now + span_ms], window)
      -- Agents' spans differ, so the latest entry may not be the last to end.
      redis.call('PEXPIREAT', key.user_rates, redis.call('ZRANGE', key.user_rates, -1, -1, 'WITHSCORES')[2])
      remeasure(key.user_rates)
    end
  end
  return limits
end
