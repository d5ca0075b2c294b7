-- Ends a call. Every final state is reached through `end_call`, which stores the outcome and tells the waiters.
-- needs: calls/lib/accounting calls/lib/idempotency calls/lib/payloads calls/lib/rate calls/lib/waiters
-- needs: calls/lib/waking storage/lib/eviction

local function outcome_head(id, state)
  local status = state == 'completed' and 'SUCCESS' or state == 'cancelled' and 'REVOKED' or 'FAILURE'
  return '{"task_id":' .. cjson.encode(id) .. ',"status":"' .. status
    .. '","traceback":null,"children":[],"date_done":null,"result":'
end

-- An outcome in which Celery finds an exception, but for its closing brace.
local function failure_head(id, state, code, message)
  local kind = state == 'cancelled' and '"TaskRevokedError","exc_module":"celery.exceptions"'
    or '"ToolqError","exc_module":null'
  return outcome_head(id, state)
    .. '{"exc_type":' .. kind .. ',"exc_message":[' .. cjson.encode(code .. ': ' .. message) .. ']}'
end

-- Celery's waiters listen on a channel with the outcome's name, and need the whole outcome in the message.
local outcome_names, outcomes_of_tasks = {}, {}

local function count_listeners(...)
  local counts = redis.pcall('PUBSUB', 'NUMSUB', ...)
  return counts.err and {} or counts
end

at_the_end(function()
  for _, name in ipairs(outcomes_of_tasks) do
    publish(name, strings[name])
  end
  -- A Celery app may also wait for a client's call. That is rare, so ask once for the whole batch.
  local counts = outcome_names[1] and count_listeners(unpack(outcome_names)) or {}
  for at = 2, #counts, 2 do
    if counts[at] > 0 then
      publish(counts[at - 1], strings[counts[at - 1]])
    end
  end
end)

-- toolq's clients get only the size of a large outcome and then fetch it, because Redis may disconnect a subscriber
-- that is sent a large message.
local function announce(call, waiters, name, outcome)
  local length = outcome[2] or #outcome
  if not outcome[1] then
    local names = call.is_task and outcomes_of_tasks or outcome_names
    names[#names + 1] = name
  end
  tell_waiters(waiters, call.id, call.code and '' or length <= 16384 and outcome or digits[length])
end

-- Returns the outcome and its message.
local function note_failure(call, ending)
  local message = ending.message
  call.state, call.code = ending.state, ending.code
  if call.attempt > 0 then
    message = message .. (message:find('[.!?]$') and '' or '.')
      .. (call.steps and ' `toolq show ' .. call.id .. '` lists its steps.' or ' The tool may have run.')
  end
  return failure_head(call.id, call.state, call.code, message) .. '}', message
end

-- Arguments are kept only for `retry`, so a completed call loses them.
local function drop_request(call)
  call.arguments, call.context, call.approved = nil, nil, nil
  for name in pairs(call.apart or {}) do
    if name ~= 'continuation' then
      detach(call, name)
    end
  end
end

-- `ending` has either an `outcome`; or a `state`, a `code`, a `message` and perhaps `retry_after` and `upstream`.
local function end_call(call, ending)
  if call.rate_ms then
    release_rate(call)
  end
  local id, outcome, waiters, message = call.id, ending.outcome, call.waiters, nil
  call.state, call.finished, call.lane, call.deadline, call.waiters = 'completed', now, false, false, false
  if not outcome then
    outcome, message = note_failure(call, ending)
  end
  if call.apart then
    detach(call, 'checkpoint')
  end
  local name, is_staged = key.outcome .. id, outcome[1]
  call.outcome_bytes = is_staged and store(name, outcome) or string_cost(#outcome)
  local packed = account_for(call, not message and outcome, message)
  strings[name] = not is_staged and outcome or nil

  -- The outbox has what a script can't send. That needs the outcome, so retention starts only after it.
  local is_unpublished = is_staged and (count_listeners(name)[2] or 0) > 0
  local is_unsent = is_unpublished or call.is_bridged or call.continuation
    or call.has_others and (call.is_kept or call.kept_steps or has_apart(call, 'continuation'))
  if is_unsent then
    call.is_unsent, call.is_unpublished, packed = true, is_unpublished or nil, nil
  end
  if message then
    call.message, call.retry_after, call.upstream, packed = message, ending.retry_after, ending.upstream, nil
    drop_questions(call)
  elseif is_unsent or call.apart then
    drop_request(call)
  end
  packed = save(call, packed)

  if is_unsent then
    -- On a Cluster, the parent may be in another partition. Then a janitor wakes it.
    local parent = call.is_kept and load(call.parent)
    set_member(key.outbox, id, digits[parent and not is_unpublished and now + KEPT_CHECK_MS or now])
    if parent then
      wake(parent)
    end
  else
    retire(call, #packed, now)
  end
  if call.key and call.attempt == 0 then
    write_key(call.key, nil)
  elseif call.key then
    retain_key(call.key, call.agent or '', id, now)
  end
  if call.state == 'interrupted' and not call.same_as then
    set_member(key.interrupted, id, digits[now])
    notify(about(call, {type = 'call_interrupted'}), id)
  end
  announce(call, waiters, name, outcome)
end
