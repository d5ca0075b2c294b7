-- Replaces the policy's hash with the fields that were staged for it.
-- needs: storage/lib/measuring

-- `staged` is {the hash where they are, their number}. Any further fields and values are stored with them.
local function swap_policy_fields(staged, stamp, ...)
  redis.call('HSET', staged[1], 'stamp', stamp, ...)
  redis.call('UNLINK', key.policy)
  redis.call('RENAME', staged[1], key.policy)
  redis.call('PERSIST', key.policy)
  remeasure(key.policy)
end
