-- Decides the fate of a call whose worker or server died: it runs again, or ends as interrupted.
-- needs: delivery/lib/requeue

local MAX_ATTEMPTS = 3

-- An unclaimed call never reached its server. A claimed one may have, so it is sent again only if it is repeatable.
local function abandon(call, cause)
  if call.state ~= 'running' then
    requeue(call)
  elseif call.repeatable ~= true then
    settle(call, {
      state = 'interrupted', code = 'interrupted',
      message = 'The outcome is unknown: ' .. cause
        .. (call.steps and '.' or '. Check its effects, then `toolq retry` it if need be.'),
    })
  elseif call.attempt >= MAX_ATTEMPTS then
    fail(call, 'server_error',
      'All ' .. MAX_ATTEMPTS .. ' attempts were cut short; in the last, ' .. cause .. '. See `toolq logs`.')
  else
    call.cut_short, call.is_woken = call.cut_short or {}, nil
    table.insert(call.cut_short, {worker = call.worker or nil, started = call.started or now, ended = now})
    set_deadline(call, now + call.wait)
    requeue(call)
  end
end
