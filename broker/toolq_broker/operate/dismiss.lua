-- Notes that an interrupted call has been dealt with.
-- Given: id, by, reason?, resent_after_ms?.
-- Changes: marks the record, and takes the call off the list of those that wait for an operator, with an audit entry.
-- Replies: 1 if this dismissal took effect; 0 if the call isn't interrupted, or was dismissed or retried before; nil if
--   it is unknown.
-- needs: calls/lib/record storage/lib/logs

local function run(request)
  local call = load(request.id)
  if not call then
    return
  elseif call.state ~= 'interrupted' or call.dismissed_by or call.retried_as then
    return request.resent_after_ms and call.dismissed_by == request.by and 1 or 0
  end
  call.dismissed_by = request.by
  save(call)
  set_member(key.interrupted, call.id, false)
  audit_action(about(call, {type = 'call_dismissed', by = request.by, message = request.reason}), call.id)
  return 1
end
