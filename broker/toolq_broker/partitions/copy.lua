-- Brings a partition's copies of the home's settings up to date.
-- Given: pauses_version and pauses (scores and subjects), and perhaps policy_stamp and policy_fields? ({the hash where
--   they are staged, their number}). From the registry also retention, generation and servers (its own). From a worker
--   that stands in for it, read_at (this node's time before the worker read the home's policy).
-- Changes: those copies. If the pauses or the policy have changed, it wakes the workers and starts to unpark lanes.
-- Replies: 1; or 0 if it has another policy, and must be sent the new one.
-- needs: calls/lib/parking catalog/lib/policy_fields catalog/lib/servers

-- As long as a registry's lead lasts.
local VISIT_MS = 3000

local function copy_pauses(request)
  if request.pauses_version > tonumber(redis.call('GET', key.pauses_version) or 0) then
    redis.call('SET', key.pauses_version, digits[request.pauses_version])
    redis.call('UNLINK', key.pauses)
    for at = 1, #request.pauses, 2 do
      redis.call('ZADD', key.pauses, request.pauses[at + 1], request.pauses[at])
    end
    remeasure(key.pauses)
    return true
  end
end

local function copy_policy(request)
  local staged = request.policy_fields
  if staged and redis.call('HLEN', staged[1]) == staged[2] then
    swap_policy_fields(staged, request.policy_stamp)
    return true
  end
end

-- A registry copies a policy before it publishes it. So a worker's is out of date if one has been here since it read.
local function may_set_policy(request)
  return request.retention
    or request.read_at and now - request.read_at < VISIT_MS and redis.call('EXISTS', key.registry) == 0
end

local function run(request)
  local has_changed, is_current = copy_pauses(request), true
  if request.retention then
    redis.call('SET', key.format, FORMAT, 'NX')
    if redis.pcall('GET', key.retention) ~= request.retention then
      redis.call('SET', key.retention, request.retention)
    end
    if mending('HGET', key.catalog, 'generation') ~= digits[request.generation] then
      redis.call('HSET', key.catalog, 'generation', digits[request.generation])
    end
    set_servers(request.servers)
    redis.call('SET', key.registry, '', 'PX', VISIT_MS)
  end
  if may_set_policy(request) and mending('HGET', key.policy, 'stamp') ~= request.policy_stamp then
    is_current = copy_policy(request)
    has_changed = has_changed or is_current
  end
  if has_changed then
    start_unparking()
    unpark()
    for _, lease in ipairs(redis.call('ZRANGE', key.leases, now, '+inf', 'BYSCORE')) do
      tell_worker(lease, 'recheck', '')
    end
  end
  return is_current and 1 or 0
end
