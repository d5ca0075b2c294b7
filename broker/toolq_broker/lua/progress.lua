-- needs: record

local function run(request)
  local call = load(request.id)
  if is_holder(call, request) and call.state == 'running' then
    store(call, 'progress', request.progress, 'total', request.total or '')
    emit(
      'tool_progress', 'callId', call.id, 'tool', call.tool, 'server', call.server, 'agent', call.agent or '',
      'progress', request.progress, 'total', request.total or '', 'message', request.message or ''
    )
  end
end
