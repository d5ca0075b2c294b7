-- The part of the policy that scripts act on, and the operator's brake.

local policy_fields = {}
local function policy(field)
  if policy_fields[field] == nil then
    policy_fields[field] = redis.call('HGET', key.policy, field)
  end
  return policy_fields[field]
end

local paused
local function is_paused(kind, name)
  if not paused then
    paused = {}
    for _, subject in ipairs(redis.call('ZRANGE', key.pauses, '+inf', '+inf', 'BYSCORE')) do
      paused[subject] = true
    end
  end
  return name and paused[kind .. ' ' .. name]
end
