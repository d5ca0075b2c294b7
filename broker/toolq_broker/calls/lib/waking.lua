-- Tells a call that one of its steps has ended.
-- needs: calls/lib/record

-- An ended step stays in the outbox while its parent keeps it. This often, a janitor checks that the parent is open.
local KEPT_CHECK_MS = 60000

-- A worker reads a call's steps only after its claim, so a queued call misses nothing. A running one may have read
-- them already, so it gets a mark that keeps it from waiting.
local function wake(call)
  if call.state == 'waiting' then
    call.state, call.deadline, call.is_woken, call.has_news = 'queued', now + call.wait, true, nil
    place(call)
    save(call)
  elseif call.state == 'running' and not call.has_news then
    call.has_news = true
    save(call)
  end
end
