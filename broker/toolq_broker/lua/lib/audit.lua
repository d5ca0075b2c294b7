-- needs: retention policy
-- The audit trail. The second part of an entry's id counts the entries, so a reader sees how many it has missed.

local LONGEST_PAYLOAD = 4096

local audit_ms, audit_number
local function append_audit(...)
  if not audit_number then
    local last = redis.call('XREVRANGE', key.audit, '+', '-', 'COUNT', 1)[1]
    local ms, number = (last and last[1] or '0-0'):match('(%d+)-(%d+)')
    audit_ms, audit_number = math.max(now, tonumber(ms)), tonumber(number)
  end
  audit_number = audit_number + 1
  redis.call('XADD', key.audit, 'MAXLEN', '~', retention('audit_entries'), audit_ms .. '-' .. audit_number, ...)
end

-- What an operator did. It is news as well.
local function audit_action(kind, ...)
  append_audit('type', kind, ...)
  emit(kind, ...)
end

local function disclosed_arguments(call)
  local both = policy('audit_arguments') and redis.call('HMGET', key.call .. call.id, 'bound_arguments', 'arguments')
  return both and (both[1] or both[2] or call.arguments or ''):sub(1, LONGEST_PAYLOAD) or ''
end

local generation
local function audit_call(call, state, code, result, wait_ms, run_ms)
  generation = generation or redis.call('HGET', key.catalog, 'generation') or '0'
  append_audit(
    'callId', call.id, 'agent', call.agent or '', 'tool', call.tool, 'mcpServer', call.server,
    'facts', call.facts or '', 'generation', generation, 'worker', call.worker or '',
    'attempt', call.attempt, 'state', state, 'code', code or '', 'sameAs', call.same_as or '',
    'waitMs', wait_ms, 'runMs', run_ms, 'argumentsDigest', call.digest or '',
    'decidedBy', call.decided_by or '', 'heldDigest', call.held_digest or '',
    'arguments', disclosed_arguments(call),
    'result', result and policy('audit_results') and result:sub(1, LONGEST_PAYLOAD) or ''
  )
end
