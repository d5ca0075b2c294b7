-- Puts a call that a worker had back at the front of its lane. With `host`, only that worker may take it.
-- With `delay_ms`, it is in no lane for that long, and the sweep then puts it there.
-- needs: calls/lib/settle

local function requeue(call, host, delay_ms)
  local loss = session_loss(call)
  if loss then
    return fail(call, 'session_lost', loss)
  end
  release_rate(call)
  if host then
    call.lane = lane_name(call, ROUTED, host)
  elseif delay_ms then
    call.delayed_until = now + delay_ms
  else
    place(call)
  end
  drop_questions(call)
  call.state, call.lease = 'queued', nil
  save(call)
end
