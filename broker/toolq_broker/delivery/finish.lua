-- Stores the result or the error of a call that a worker holds.
-- Given: id, lease, delivery, and either outcome (the result in Celery's format) and is_error?; or code, message,
--   worker, summary?, retry_after?, upstream?, unsent? (the server never got it, so the attempt doesn't count).
-- Changes: settles the call as completed or failed; or as interrupted, if its checkpoint is of no use. A call that was
--   interrupted before only keeps the result, and audits that.
-- Replies: the call's state, or nil if the delivery is stale.
-- needs: calls/lib/settle

-- The call stays interrupted, since its caller was told so. The result lets an operator see what really happened.
local function keep_late_result(call, outcome, is_error)
  attach(call, 'late_result', outcome, true)
  save(call)
  local result = policy('audit_results')
    and start_of(outcome, payload_key(call.id, 'late_result'), result_label(call, is_error))
  audit_action(about(call, {type = 'late_result', isError = is_error, result = result or nil}), call.id)
  if not call.is_unsent then
    retain('interrupted', call.agent or '', call.id, call.apart.late_result, now, true)
  end
end

local function run(request)
  local call = load(request.id)
  if not is_holder(call, request) then
    return
  elseif OPEN[call.state] then
    if request.unsent and call.state == 'running' and not call.steps then
      call.attempt = call.attempt - 1
    end
    if request.code then
      request.state = request.code == 'interrupted' and call.steps and 'interrupted' or 'failed'
      call.worker = call.worker or request.worker
      call.summary = call.summary or request.summary
    elseif request.is_error then
      note_tool_error(call)
    end
    local stamp = call.standby
    settle(call, request)
    if stamp and call.deliveries == 1 then
      -- The call came by a hand-over and its slot is free again, so the worker can have the next one.
      stand_by(call.lease, call.server, stamp)
    end
  elseif call.state == 'interrupted' and request.outcome and not has_apart(call, 'late_result') then
    keep_late_result(call, request.outcome, request.is_error)
  end
  return call.state
end
