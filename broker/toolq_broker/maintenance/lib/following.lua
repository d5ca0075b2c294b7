-- A Celery message that repeats an idempotency key has its own id. Gives it the outcome of the call that has the key.
-- needs: calls/lib/settle

local copied_bytes_left = 1048576

-- Copies the next piece of an outcome, under the follower's own id. Returns it as a staged value once it is whole.
local function copy_outcome(call, original)
  local source, copy, head = key.outcome .. original.id, key.staged .. call.id, outcome_head(call.id, 'completed')
  if original.is_error and call.raise_on_error then
    local message = 'Call ' .. original.id .. ' has this key, and its tool reported a failure.'
    head = failure_head(call.id, 'failed', 'tool_error', message) .. result_label(call, true)
  end
  local label = result_label(original, original.is_error)
  local start = select(2, redis.call('GETRANGE', source, 0, 4095):find(label, 1, true))
  local whole, length = #head + redis.call('STRLEN', source) - start, redis.call('STRLEN', copy)
  if length == 0 then
    length = redis.call('APPEND', copy, head)
  end
  local piece = redis.call('GETRANGE', source, start + length - #head, start + length - #head + copied_bytes_left - 1)
  copied_bytes_left = copied_bytes_left - #piece
  length = redis.call('APPEND', copy, piece)
  redis.call('PEXPIRE', copy, 60000)
  if length >= whole and length > 65536 then
    return {copy, length}
  elseif length >= whole then
    return redis.call('GETDEL', copy)
  end
end

-- Returns true if it must be called again at once.
local function follow(call)
  local original = load(call.same_as)
  if original and OPEN[original.state] then
    return set_member(key.open, call.id, digits[now + 250])
  elseif original and strings[key.outcome .. original.id] then
    return true  -- it ended in this run, so its outcome isn't written yet
  end
  call.attempt, call.started = original and original.attempt or 1, now
  if not original or redis.call('EXISTS', key.outcome .. original.id) == 0 then
    fail(call, 'expired', 'The call that has this key is no longer kept.')
  elseif original.state ~= 'completed' then
    settle(call, {
      state = original.state, code = original.code,
      message = 'Call ' .. original.id .. ' has this key, and it ended without a result.',
    })
  else
    local outcome = copied_bytes_left > 0 and copy_outcome(call, original)
    if outcome and original.is_error then
      note_tool_error(call)
    end
    return not outcome or settle(call, {outcome = outcome})
  end
end
