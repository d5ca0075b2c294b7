-- needs: record queue retention
-- The one way into a final state.

local CELERY_STATUS = {completed = 'SUCCESS', failed = 'FAILURE', interrupted = 'FAILURE', cancelled = 'REVOKED'}
local LARGEST_INLINE_OUTCOME = 16384

local generation
local function audit(call, state, code)
  generation = generation or redis.call('HGET', key.catalog, 'generation') or '0'
  local started = call.attempt > 0 and call.started or now
  redis.call(
    'XADD', key.audit, 'MAXLEN', '~', retention('audit_entries'), '*',
    'callId', call.id, 'agent', call.agent or '', 'tool', call.tool, 'mcpServer', call.server,
    'facts', call.facts or '', 'generation', generation, 'worker', call.worker or '',
    'attempt', call.attempt, 'state', state, 'code', code or '', 'sameAs', call.same_as or '',
    'waitMs', started - (call.created or now), 'runMs', now - started, 'argumentsDigest', call.digest or ''
  )
  emit(
    'tool_result', 'callId', call.id, 'tool', call.tool, 'server', call.server, 'agent', call.agent or '',
    'state', state, 'code', code or '', 'runMs', now - started
  )
end

local function outcome_head(id, state)
  return '{"task_id":' .. cjson.encode(id) .. ',"status":"' .. CELERY_STATUS[state]
    .. '","traceback":null,"children":[],"date_done":null,"result":'
end

local function celery_exception(state, code, message)
  local kind = state == 'cancelled' and '"TaskRevokedError","exc_module":"celery.exceptions"'
    or '"ToolqError","exc_module":null'
  return '{"exc_type":' .. kind .. ',"exc_message":[' .. cjson.encode(code .. ': ' .. message) .. ']}'
end

local function settle_key(call)
  if call.attempt == 0 then
    redis.call('DEL', key.key .. call.key)
    redis.call('ZREM', key.keys, call.key)
  else
    redis.call('PEXPIRE', key.key .. call.key, retention('keys_ms'))
    redis.call('ZADD', key.keys, now + retention('keys_ms'), call.key)
  end
end

-- `ending` has a state, and either a result or a code and a message.
local function settle(call, ending)
  if call.lease then
    redis.call('SREM', key.held .. call.lease, call.id)
  elseif call.state == 'queued' then
    remove_entry(queue_list(call.server, call.priority), REFERENCE .. call.id)
  end
  redis.call('ZREM', key.open, call.id)
  drop_questions(call)
  call.state = ending.state

  local value, size = ending.result, call.size
  if value then
    -- Arguments are kept only for `retry`.
    store(call, 'state', call.state, 'finished', now)
    redis.call('HDEL', key.call .. call.id, 'arguments')
    size = RECORD_BYTES + #value
  else
    local message = ending.message .. (call.attempt > 0 and ' The tool may have run.' or '')
    store(call, 'state', call.state, 'finished', now, 'code', ending.code, 'message', message)
    for _, detail in ipairs({'retry_after', 'upstream'}) do
      if ending[detail] then
        store(call, detail, ending[detail])
      end
    end
    value = celery_exception(call.state, ending.code, message)
  end
  local outcome = outcome_head(call.id, call.state) .. value .. '}'
  redis.call('SET', key.outcome .. call.id, outcome)

  if call.key then
    settle_key(call)
  end
  if call.has_sequel then
    -- The sequel needs the outcome, so retention starts when it has been sent.
    count_bytes('open', size - call.size)
    store(call, 'size', size)
    redis.call('ZADD', key.sequels, now, call.id)
  else
    retire(call, size)
  end
  audit(call, call.state, ending.code)

  -- Celery's waiters read the message itself. toolq's get a large outcome by its id, because a large
  -- message makes Redis drop the subscriber.
  redis.call('PUBLISH', key.outcome .. call.id, outcome)
  tell_waiters(call, ending.result and #outcome <= LARGEST_INLINE_OUTCOME and outcome or '')
end

local function fail(call, code, message)
  settle(call, {state = 'failed', code = code, message = message})
end

local function expire(call)
  fail(call, 'expired', 'The call waited past its deadline: '
    .. (call.note or "no worker had a free connection to server '" .. call.server .. "'")
    .. '. See `toolq status`, or allow a longer wait.')
end
