-- Tells a call that one of its steps has ended, in another partition.
-- Given: id.
-- Changes: waiting -> queued, at the front. A running call gets a mark that keeps it from waiting.
-- Replies: 1 if the call is open, else 0.
-- needs: calls/lib/waking

local function run(request)
  local call = load(request.id)
  if call then
    wake(call)
  end
  return call and OPEN[call.state] and 1 or 0
end
