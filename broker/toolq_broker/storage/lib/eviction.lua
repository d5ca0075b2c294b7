-- Keeps what toolq stores within its budget, by dropping what is worth least.
-- needs: storage/lib/logs storage/lib/retention storage/lib/sizes

local function entries_of(kind, agent)
  return mending('LLEN', key.retained .. kind .. ':' .. agent)
end

-- Its parts are nested, because Lua makes each top-level function anew in every run, and few runs evict anything.
local function evict_down_to(most)
  -- Each kind in turn is cut down to this share, until the rest fits.
  local EVICTION_ORDER = {
    {'refusals', 0.02}, {'events', 0.03}, {'notices', 0.02}, {'disposable', 0.1}, {'audit', 0.35},
    {'results', 0.15}, {'sessions', 0.05}, {'interrupted', INTERRUPTED_SHARE}, {'audit', 0.05}, {'results', 0.05},
  }

  local function first_of(index, kinds, ...)
    local best_kind, best_agent, best_score
    for _, kind in ipairs(kinds) do
      local agent, score = unpack(mending('ZRANGE', index .. kind, '0', '0', 'WITHSCORES', ...))
      score = agent and score * (... and -1 or 1)
      if agent and (not best_score or score < best_score) then
        best_kind, best_agent, best_score = kind, agent, score
      end
    end
    return best_kind, best_agent, best_score and math.abs(best_score)
  end

  local RESULTS = {'results', 'keyed'}

  -- One large result may go over the budget for some seconds, or it would be gone before its caller had read it.
  -- Returns its bytes, which nothing else has to make room for.
  local function spared_bytes()
    local kind, agent, bytes = first_of(key.holdings, RESULTS, 'REV')
    local is_spared = kind and bytes > room() / 8 and entries_of(kind, agent) == 1
      and now - (mending('ZSCORE', key.oldest .. kind, agent) or 0) < OVERSIZE_MS
    return is_spared and bytes or 0
  end

  -- An agent that holds over a quarter, or with one call over half, loses its own oldest. Otherwise the oldest go.
  local function evict_calls(kinds, held, wanted, spared)
    local kind, agent, bytes = first_of(key.holdings, kinds, 'REV')
    if kind and bytes ~= spared and bytes > held / (entries_of(kind, agent) > 1 and 4 or 2) then
      forget(kind, agent, math.min(wanted, bytes / 8), math.huge)
      return true
    end
    local time
    kind, agent, time = first_of(key.oldest, kinds)
    if not kind or tonumber(mending('ZSCORE', key.holdings .. kind, agent)) == spared then
      return false
    end
    forget(kind, agent, wanted, time + (now - time) / 8)
    return true
  end

  local function evict_disposable()
    local name = mending('ZRANGE', key.disposable, '0', '0')[1]
    if name then
      redis.call('UNLINK', name)
      measure(name)
    end
    return name
  end

  -- Returns whether it found something to drop.
  local function evict_one(kind, held, wanted, spared)
    if kind == 'results' or kind == 'interrupted' or kind == 'sessions' then
      return evict_calls(kind == 'results' and RESULTS or {kind}, held, wanted, spared)
    end
    deletions_left = deletions_left - (LOGS[kind] and 50 or 10)
    return kind == 'disposable' and evict_disposable() or LOGS[kind] and trim(LOGS[kind], 0)
  end

  if stored_bytes() - spared_bytes() <= most then
    return
  end
  -- Going a little lower saves doing this in every run.
  local goal, totals = most - math.min(most / 100, 262144), usage()
  for _, step in ipairs(EVICTION_ORDER) do
    local kind, share = step[1], step[2] * room()
    repeat
      local spared = spared_bytes()
      local held = totals[kind] + (kind == 'results' and totals.keyed - spared or 0)
      local wanted = math.min(stored_bytes() - spared - goal, held - share)
    until wanted <= 0 or deletions_left <= 0 or not evict_one(kind, held, wanted, spared)
  end
end

local function evict()
  local totals = usage()
  if totals.oversize > retention().max_bytes and entries_of('oversize', '') > 2 then
    forget('oversize', '', 1, math.huge)
  end
  -- An upgrade or a restore may leave more than the budget. That is allowed at first, and gives way as new calls come.
  local most = math.max(retention().max_bytes, now < totals.allowed_until and totals.allowed or 0)
  if stored_bytes() > most then
    evict_down_to(most)
  end
end

after_batch(function()
  return usage_table and evict()
end)
