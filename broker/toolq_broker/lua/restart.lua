-- needs: record
-- Asks every worker that hosts a server for a fresh connection to it. Replies with how many were asked.

local function run(request)
  return tell_hosts(request.server, 'restart')
end
