-- Stores or deletes an encrypted value.
-- Given: field (of a login or a secret) or step (the name of a value that expires) with life_ms; value? (without it,
--   deletes); expected? (the stored value that it may replace, or '' for none); action? (to audit with the change).
-- Changes: writes the value. Only a new one can be refused for lack of room, so a refreshed token always lands.
--   Tells every worker of a change to a login or a secret.
-- Replies: 1; 0 if another value is stored than was expected, or there is none to delete; or 'full'.
-- needs: delivery/lib/workers storage/lib/logs storage/lib/measuring

local MOST_STEPS = 20000
local BUDGET_FOR_A_STEP = 50000  -- ten times a usual step's size
local CREDENTIALS_SHARE = 0.25

local function has_room(request)
  if request.field then
    return (tonumber(mending('HGET', key.sizes, key.credentials)) or 0) < retention().max_bytes * CREDENTIALS_SHARE
  end
  local most = math.min(MOST_STEPS, retention().max_bytes / BUDGET_FOR_A_STEP)
  return mending('ZCOUNT', key.login_steps, digits[now], '+inf') < most
end

local function delete(request)
  if request.field then
    redis.call('HDEL', key.credentials, request.field)
  else
    redis.call('DEL', key.login_step .. request.step)
    mending('ZREM', key.login_steps, request.step)
  end
end

local function store(request)
  if request.field then
    redis.call('HSET', key.credentials, request.field, request.value)
    return
  end
  redis.call('SET', key.login_step .. request.step, request.value, 'PX', digits[request.life_ms])
  redis.call('ZREMRANGEBYSCORE', key.login_steps, '-inf', digits[now])
  redis.call('ZADD', key.login_steps, digits[now + request.life_ms], request.step)
  redis.call('PEXPIREAT', key.login_steps, redis.call('ZRANGE', key.login_steps, -1, -1, 'WITHSCORES')[2])
  remeasure(key.login_steps)
end

local function run(request)
  local name = request.field and key.credentials or key.login_step .. request.step
  local stored = request.field and redis.call('HGET', name, request.field) or request.step and redis.call('GET', name)
  -- Each encryption has its own nonce, so an equal value means that this request was sent again.
  if stored and stored == request.value then
    return 1
  elseif request.expected and request.expected ~= (stored or '') or not (stored or request.value) then
    return 0
  elseif not stored and not has_room(request) then
    return 'full'
  elseif request.value then
    store(request)
  else
    delete(request)
  end
  redis.call('SET', key.format, FORMAT, 'NX')
  remeasure(name)
  for _, lease in ipairs(request.field and redis.call('ZRANGE', key.leases, now, '+inf', 'BYSCORE') or {}) do
    tell_worker(lease, 'credential', request.field)
  end
  if request.action then
    audit_action(request.action)
    if request.action.type == 'login_lost' then
      notify(request.action)
    end
  end
  return 1
end
