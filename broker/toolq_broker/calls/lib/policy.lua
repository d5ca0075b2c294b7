-- Reads the parts of the policy that scripts act on, and which servers and agents an operator has paused.

local policy_fields = {}
local function policy(field)
  if policy_fields[field] == nil then
    policy_fields[field] = redis.call('HGET', key.policy, field)
  end
  return policy_fields[field]
end

-- An agent's limits: the most calls that it may have open, and its rate's count and span. 0 is no limit.
local quotas = {}
local function quota_of(agent)
  agent = agent or ''
  if not quotas[agent] then
    local own = policy('quota ' .. agent)
    local pending, count, span_ms, weight = (own or policy('quota default') or '0 0 0'):match('(%d+) (%d+) (%d+)(.*)')
    quotas[agent] = {
      pending = pending + 0, count = count + 0, span_ms = span_ms + 0, weight = tonumber(weight) or 1,
      falls_under_default = not own,
    }
  end
  return quotas[agent]
end

local paused
local function pauses()
  if not paused then
    local found = {}
    for _, subject in ipairs(redis.call('ZRANGE', key.pauses, '+inf', '+inf', 'BYSCORE')) do
      found[subject] = true
    end
    paused = found
  end
  return paused
end

local function is_server_paused(server)
  return next(pauses()) and paused['server ' .. server]
end

local function is_agent_paused(agent)
  return next(pauses())
    and (paused['agent ' .. (agent or '')] or paused['agent default'] and quota_of(agent).falls_under_default)
end

local function is_call_paused(call)
  return next(pauses()) and (is_server_paused(call.server) or is_agent_paused(call.agent))
end
