-- Stores the caller's answer to an open question of a running call.
-- Given: id, name (the question's), answer, agent?, user?, owner? (an MCP session). The last three must be the call's.
-- Changes: replaces the question with its answer, and tells the call's worker.
-- Replies: 1; 0 if no such question is open to this caller; or 'overloaded' if the budget has no room for the answer.
-- needs: calls/lib/payloads storage/lib/budget

local function run(request)
  local call, question = load(request.id), 'question ' .. request.name
  local asked_bytes = call and has_apart(call, question)
  if not asked_bytes or call.agent ~= request.agent or call.user ~= request.user or call.owner ~= request.owner then
    return 0
  end
  local growth = length_of(request.answer) - asked_bytes
  if growth > LARGEST_IN_RECORD and not has_room_for(call, growth) then
    return 'overloaded'
  end
  attach(call, 'answer ' .. request.name, request.answer, true)
  detach(call, question)
  save(call)
  tell_worker(call.lease, 'answer', call.id)
  return 1
end
