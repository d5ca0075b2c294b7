-- Reads how far the audit trail has got.
-- Given: after? (an entry's id).
-- Changes: nothing.
-- Replies: {the time and the number of its last entry, the age in ms of its oldest entry after `after`, or 0}.
-- needs: storage/lib/logs

local function run(request)
  -- Unlike the streams, this mark outlasts the trimming of their last entries.
  local last, oldest = usage().audit_last, now
  last = last ~= 0 and last or last_in('audit')
  for _, stream in ipairs(request.after and {key.audit, key.refusals} or {}) do
    local entry = mending('XRANGE', stream, '(' .. request.after, '+', 'COUNT', '1')[1]
    oldest = math.min(oldest, entry and tonumber(entry[1]:match('%d+')) or now)
  end
  return {last[1], last[2], now - oldest}
end
