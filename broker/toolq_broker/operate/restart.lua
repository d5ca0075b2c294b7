-- Asks every worker that hosts a server to reconnect to it.
-- Given: server, by.
-- Changes: tells the workers and, if any were listening, adds an audit entry.
-- Replies: {how many workers host it, how many of them were listening}.
-- needs: delivery/lib/workers storage/lib/logs

local function run(request)
  local hosts, asked = tell_hosts(request.server, 'restart')
  if asked > 0 then
    audit_action({type = 'restarted', by = request.by, server = request.server})
  end
  return {hosts, asked}
end
