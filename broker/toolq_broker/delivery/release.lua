-- Takes back a call that its worker won't finish.
-- Given: id, lease, delivery?, and one of: cause (the server may have got the call); damage (why the worker can't read
--   it); or note? (why it waits, for the message if it expires) with either to? (the lease that should get it) or
--   delay_ms? (for how long nobody should).
-- Changes: puts the call back at the front of a lane, or settles it if it can't or mustn't be sent again. If neither
--   works, it is reported as damaged, or its worker would ask again for ever.
-- Replies: the call's state, or nil if the delivery is stale.
-- needs: delivery/lib/abandon

-- On a Cluster, the sender knows only the other worker's lease in the home.
local function lease_that_takes(server, any_lease)
  for _, lease in ipairs(redis.call('HKEYS', key.capacity .. server)) do
    if inbox_of(lease) == inbox_of(any_lease) and is_live(lease) then
      return lease
    end
  end
end

local function release(request)
  local call = load(request.id)
  -- A worker doesn't know the delivery number of a call that is under its lease but never reached it.
  request.delivery = request.delivery or call and call.deliveries
  if not is_holder(call, request) then
    if not call then
      report_damage(request.id, 'Its record was missing.')
    end
    if not call or call.lease ~= request.lease then
      set_member(key.taken .. request.lease, request.id, false, true)
    end
    return
  elseif FINAL[call.state] then
    return call.state
  elseif request.cause then
    abandon(call, request.cause)
    return call.state
  end
  if call.state == 'running' and call.steps then
    call.is_woken = true  -- its steps may have run, so the attempt stands, and goes on
  elseif call.state == 'running' then
    call.attempt = call.attempt - 1
  end
  call.note = request.note or call.note
  requeue(call, request.to and lease_that_takes(call.server, request.to), request.delay_ms)
  return call.state
end

local function run(request)
  local succeeded, reply = false, request.damage
  if not request.damage then
    succeeded, reply = attempt(release, request)
  end
  if succeeded then
    return reply
  end
  report_damage(request.id, reply)
end
