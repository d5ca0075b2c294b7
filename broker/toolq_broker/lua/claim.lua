-- needs: record
-- queued -> running. A worker writes nothing to a server before this says yes.

local function run(request)
  local call = read_hash(key.call .. request.id, {'state', 'lease', 'turn', 'attempt', 'tool', 'server', 'agent'})
  if not is_holder(call, request) or FINAL[call.state] or not is_live(request.lease) then
    return 0
  end
  if call.state == 'queued' then
    local attempt = (call.attempt or 0) + 1
    store(
      request, 'state', 'running', 'attempt', attempt, 'started', now,
      'worker', request.worker, 'repeatable', request.repeatable, 'facts', request.facts
    )
    emit(
      'tool_start', 'callId', request.id, 'tool', call.tool, 'server', call.server, 'agent', call.agent or '',
      'worker', request.worker, 'attempt', attempt
    )
  end
  return 1
end
