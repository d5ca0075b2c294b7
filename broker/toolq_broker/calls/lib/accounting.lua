-- Records a call's end in the audit trail, the events, and the counters behind the metrics.
-- needs: storage/lib/logs storage/lib/measuring calls/lib/payloads calls/lib/policy redis/lib/tally

local FAULTS = {
  server_error = true, server_unavailable = true, timeout = true, expired = true, interrupted = true,
  session_lost = true,
}

-- A fault is a failure caused by the server or the workers, rather than by the caller, the policy or an approver.
local function is_fault(call)
  local was_left_held = call.held_digest and not call.decided_by
  return FAULTS[call.code] and not call.was_refused and not was_left_held and not call.same_as
end

-- A caller can cause any number of these at no cost, so they are logged apart.
local function is_refusal(call)
  return call.was_refused
    or call.state == 'failed' and call.attempt == 0 and not call.held_digest and not is_fault(call)
end

-- What a batch adds to each server's counters. Unknown servers and tools are counted under an empty name, or a caller
-- could create any number of metric labels.
local metrics = {}
local function metrics_of(server)
  if not metrics[server] then
    local is_known = mending('SISMEMBER', key.servers, server) == 1
    local name = key.counters .. (is_known and server or '')
    metrics[server] = {name = name, changes = tally_of(name), failures = is_known and {}}
  end
  return metrics[server]
end

-- `buckets[ms]` is the field that counts such a duration in a histogram.
local function buckets_of(histogram)
  return setmetatable({}, {__index = function(known, ms)
    local bucket = 1
    while BUCKETS_MS[bucket] and ms > BUCKETS_MS[bucket] do
      bucket = bucket + 1
    end
    known[ms] = histogram .. ' ' .. (BUCKETS_MS[bucket] and digits[BUCKETS_MS[bucket]] or 'inf')
    return known[ms]
  end})
end
local wait_buckets, run_buckets = buckets_of('wait'), buckets_of('run')

local function count_end(call, own)
  local changes, code = own.changes, call.code
  local field = 'calls ' .. call.state .. ' ' .. (code or '-') .. ' ' .. (call.summary and call.tool or '')
  changes[field] = changes[field] + 1
  if code and is_fault(call) then
    changes.faults, own.has_fault = changes.faults + 1, true
  end
  if code and call.state ~= 'cancelled' and own.failures and not call.was_refused then
    own.failures[#own.failures + 1] = call.id
  end
  if call.attempt > 0 then
    local started = call.started or now
    local wait_ms, run_ms = started - call.created, now - started
    local wait, run = wait_buckets[wait_ms], run_buckets[run_ms]
    changes[wait], changes[run] = changes[wait] + 1, changes[run] + 1
    changes.wait_ms, changes.run_ms = changes.wait_ms + wait_ms, changes.run_ms + run_ms
  end
end

-- For a call that is about to complete with a result that has `isError`.
local function note_tool_error(call)
  call.is_error = true
  tally(metrics_of(call.server).name, 'tool_errors ' .. (call.summary and call.tool or ''), 1)
end

after_batch(function()
  for server, own in pairs(metrics) do
    if own.has_fault then
      mending('HSET', own.name, 'faulted_at', digits[now])
    end
    if own.failures and own.failures[1] then
      mending('LPUSH', key.failures .. server, unpack(own.failures))
      redis.call('LTRIM', key.failures .. server, '0', '99')
      redis.call('PEXPIRE', key.failures .. server, digits[retention().results_ms])
    end
  end
end)

-- The start of a value that is text, or lies under the key `name`. It is cut between two characters.
local function start_of(value, name, skip)
  local text = type(value) == 'string' and value or strings[name] or redis.call('GETRANGE', name, 0, 8191)
  text = text:sub(skip and (select(2, text:find(skip, 1, true)) or 0) + 1 or 1, 8192)
  return #text > 4096 and (text:sub(1, 4096):gsub('[\192-\255][\128-\191]*$', '')) or skip and text:sub(1, -2) or text
end

local function start_of_arguments(call)
  local name = (call.approved or has_apart(call, 'approved')) and 'approved' or 'arguments'
  return (call[name] or has_apart(call, name)) and start_of(call[name], payload_key(call.id, name))
end

-- What comes just before the tool's result in an outcome. If Celery is to raise, its `result` is the exception.
local function result_label(call, is_error)
  return is_error and call.raise_on_error and ',"tool_result":' or ',"result":'
end

-- An error's message counts as a result, since it may quote what the server said.
local function with_disclosures(call, packed, outcome, message)
  local item = unpack_call(call.id, packed)
  item.message = policy('audit_results') and message or nil
  item.arguments = policy('audit_arguments') and start_of_arguments(call)
  item.result = outcome and policy('audit_results')
    and start_of(outcome, key.outcome .. call.id, result_label(call, call.is_error))
  return pack(item)
end

-- The log's item is the final record itself, without its payloads. Returns that.
local generation, discloses
local function account_for(call, outcome, message)
  if not generation then
    discloses = policy('audit_arguments') or policy('audit_results')
    generation = tonumber(redis.pcall('HGET', key.catalog, 'generation')) or 0
  end
  call.generation = generation
  local id, packed = call.id, pack(call, true)
  local item = discloses and with_disclosures(call, packed, outcome, message) or packed
  count_end(call, metrics[call.server] or metrics_of(call.server))
  append(call.code and is_refusal(call) and LOGS.refusals or LOGS.audit, id, item)
  append(LOGS.events, id, packed)
  return packed
end
