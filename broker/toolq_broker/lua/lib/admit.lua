-- needs: settle
-- The one way in, for a client's submission and for a Celery message alike.

local GIVEN_FIELDS = {
  'server', 'tool', 'facts', 'method', 'arguments', 'digest', 'agent', 'key', 'priority', 'timeout',
  'queue_timeout', 'notify', 'sequel', 'lineage', 'retry_of', 'same_as', 'context', 'owner',
}
-- The rest of maxBytes is for results, so that running calls can finish and be read.
local SHARE_FOR_OPEN_CALLS = 0.75

local function fingerprint(request)
  return redis.sha1hex(request.tool .. request.digest)
end

-- The id of the call that has this request's key, and a refusal if that call can't answer for it.
local function key_holder(request)
  local held = request.key and redis.call('GET', key.key .. request.key)
  if not held then
    return
  end
  local theirs, id = held:match('^(%x+) (.*)$')
  if theirs ~= fingerprint(request) then
    return id, 'key_conflict',
      'This key belongs to call ' .. id .. ', which has another tool or other arguments. Use a new key.'
  elseif redis.call('EXISTS', key.call .. id) == 0 then
    return id, 'expired',
      'This key belongs to call ' .. id .. ', which may have run and whose result is no longer kept.'
  end
  return id
end

local function size_of(request)
  return RECORD_BYTES + #(request.arguments or '') + #(request.sequel or '') + #(request.context or '')
end

local function overload(request, ahead)
  if ahead >= tonumber(request.max_queued) then
    return "The queue of server '" .. request.server .. "' is full (maxQueued is " .. request.max_queued
      .. '). Try again later, or add workers.'
  elseif unevictable_bytes() + size_of(request) > retention('max_bytes') * SHARE_FOR_OPEN_CALLS then
    return 'Open calls and idempotency keys fill their share of retention.maxBytes. Try again later, or raise it.'
  end
end

-- Writes the record. Putting it on a queue is left to the caller.
local function create(request)
  local call, fields = {id = request.id, attempt = 0, created = now, size = size_of(request)}, {}
  for _, name in ipairs(GIVEN_FIELDS) do
    if request[name] then
      call[name], fields[#fields + 1], fields[#fields + 2] = request[name], name, request[name]
    end
  end
  local eta = math.max(now, tonumber(request.eta or 0))
  call.state = eta > now and 'scheduled' or 'queued'
  call.deadline = math.min(eta + request.queue_timeout, tonumber(request.expires) or math.huge)
  store(call, 'state', call.state, 'created', now, 'deadline', call.deadline, 'size', call.size, unpack(fields))
  if call.sequel then
    call.has_sequel = 1
    store(call, 'has_sequel', 1)
  end
  if call.key then
    redis.call('SET', key.key .. call.key, fingerprint(request) .. ' ' .. call.id)
    redis.call('ZADD', key.keys, '+inf', call.key)
  end
  local due = call.same_as and now or eta > now and math.min(eta, call.deadline) or call.deadline
  redis.call('ZADD', key.open, due, call.id)
  count_bytes('open', call.size)
  return call
end
