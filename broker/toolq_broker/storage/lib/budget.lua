-- The shares of the budget that open calls and idempotency keys may take. These are never evicted, so past its share a
-- new one is refused.
-- needs: storage/lib/usage calls/lib/record

local KEY_BYTES = 135
local KEYS_SHARE, INTERRUPTED_SHARE = 0.5, 0.1

local function key_bytes()
  return usage().keys + open_counts.keys * KEY_BYTES
end

local open_share_bytes
local function open_share()
  if not open_share_bytes then
    local totals, whole = usage(), room()
    local others = totals.keys + math.min(totals.interrupted, whole * INTERRUPTED_SHARE)
    open_share_bytes = math.max(whole * 0.8 - others, whole * 0.1)
  end
  return open_share_bytes
end

-- An agent may hold a few times what it leaves free. So a lone agent gets most of a share, and never all of it.
local HELD_PER_FREE = 4
local function has_room_for(call, bytes)
  local held = open_counts[counts_by_common[call.common].bytes]
  return held + bytes <= HELD_PER_FREE * (open_share() - open_counts.bytes - bytes)
end

local key_holdings = {}
local function has_room_for_a_key(agent)
  agent = agent or ''
  key_holdings[agent] = key_holdings[agent] or tonumber(mending('ZSCORE', key.holdings .. 'keys', agent) or 0)
  return key_holdings[agent] + KEY_BYTES <= 9 * (room() * KEYS_SHARE - key_bytes() - KEY_BYTES)
end

local COUNTED_KINDS = {
  'results', 'keyed', 'interrupted', 'sessions', 'keys', 'audit', 'refusals', 'events', 'notices', 'disposable',
  'permanent',
}

-- Oversize results are left out. They are kept for seconds, and making room for one would cost all the other results.
local function stored_bytes()
  local totals, sum = usage(), open_counts.bytes
  for _, kind in ipairs(COUNTED_KINDS) do
    sum = sum + totals[kind]
  end
  return sum
end

-- After an upgrade or a restore. It leaves room too for the results of the open calls, and for what workers write as
-- they start.
local function allow_what_is_stored()
  usage().allowed, usage().allowed_until = stored_bytes() * 1.1 + open_counts.bytes * 3 + 1000000, now + 3600000
end
