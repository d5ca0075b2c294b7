-- Does a bounded share of the work that falls due with time. Any number of processes may run it at once.
-- Given: nothing.
-- Changes: unparks lanes, recovers an expired lease, expires overdue calls, queues scheduled, delayed and waiting
--   ones, and ends those that follow a final call.
-- Replies: {1 if there may be more to do at once, else 0; 1 if something waits in the outbox, else 0}.
-- needs: delivery/lib/lease_end calls/lib/parking maintenance/lib/following

local AT_ONCE = 150
local OUTAGE_MS, GRACE_MS = 3000, 8000
local DIED = 'its worker died or was cut off'

local function due(name, latest, count)
  return mending('ZRANGE', name, '-inf', digits[latest], 'BYSCORE', 'LIMIT', 0, count)
end

-- A gap between sweeps suggests that Redis was down and no worker could renew its lease, so give them time to return.
local function leases_are_spared()
  local swept, spared_until = unpack(mending('HMGET', key.last_sweep, 'swept', 'spared_until'))
  spared_until = now - (tonumber(swept) or now) > OUTAGE_MS and now + GRACE_MS or tonumber(spared_until) or 0
  redis.call('HSET', key.last_sweep, 'swept', digits[now], 'spared_until', digits[spared_until])
  return now < spared_until
end

local function start_scheduled(call)
  local loss = call.session and (session_loss(call) or call.needs_state and session_closure(call))
  if loss then
    return fail(call, 'session_lost', loss)
  end
  call.state = 'queued'
  enqueue(call)
end

-- Returns true if the call needs another look at once.
local function handle_due_call(call)
  local id = call.id
  if FINAL[call.state] then
    set_member(key.open, id, call.is_unsent and digits[due_time(call)] or false)
  elseif call.same_as then
    return follow(call)
  elseif call.lease and not redis.call('ZSCORE', key.leases, call.lease) then
    abandon(call, DIED)  -- recovery missed it, because its lease's set was damaged
  elseif call.state == 'running' then
    set_member(key.open, id, digits[now + 60000])  -- the worker enforces its timeout
  elseif call.state == 'waiting' then
    wake(call)
  elseif call.deadline <= now then
    expire(call)
  elseif call.state == 'scheduled' then
    start_scheduled(call)
  else
    set_member(key.open, id, digits[due_time(call)])
    local _, host, class = parse_lane(call.lane or '')
    if class == ROUTED and not takes_calls(host, call.server) or (call.delayed_until or math.huge) <= now then
      call.delayed_until = nil
      place(call)
      save(call)
    end
    if call.session then
      advance(call.session)
      return session_failures_left == 0
    end
  end
end

local function run()
  local more = unpark()
  -- A lease at 0 has been given up, so no outage spares it.
  local lease = due(key.leases, leases_are_spared() and 0 or now, 1)[1]
  if lease then
    recover(lease, DIED)
    more = true
  end
  local ids = due(key.open, now, AT_ONCE)
  fetch(ids)
  for _, id in ipairs(ids) do
    more = handle_or_report(id, handle_due_call) or more
  end
  return {(more or #ids == AT_ONCE) and 1 or 0, #due(key.outbox, now, 1)}
end
