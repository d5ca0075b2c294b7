-- Stores what the leading registry says of the history.
-- Given: registry (its id), report? (JSON; without it, the fleet has no history).
-- Changes: the report, if this registry leads.
-- Replies: nil.

local function run(request)
  if redis.call('GET', key.registry) ~= request.registry then
    return
  elseif not request.report then
    redis.call('DEL', key.history)
  elseif redis.pcall('GET', key.history) ~= request.report then
    redis.call('SET', key.history, request.report)
  end
end
