-- Sends a command about a login to every worker that hosts a server.
-- Given: server, command, subject.
-- Changes: tells the workers.
-- Replies: how many were told.
-- needs: delivery/lib/workers

local function run(request)
  return tell_hosts(request.server, request.command, request.subject)
end
