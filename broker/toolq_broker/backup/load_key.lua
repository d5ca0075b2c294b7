-- Stores an idempotency key from a backup.
-- Given: token, digest, value, agent, time (when its retention began).
-- Changes: writes and retains the key, unless it is there, as that of a call that was open is.
-- Replies: nil.
-- needs: backup/lib/restoring calls/lib/idempotency storage/lib/retention

local function run(request)
  local digest, fingerprint = request.digest, request.value:sub(1, FINGERPRINT_LENGTH)
  local holder, held_for = read_key(digest)
  if holder and held_for ~= fingerprint then
    digest = second_key(digest, fingerprint)
  end
  if read_key(digest) then
    return
  end
  write_key(digest, request.value)
  local id = read_key(digest)
  -- A key with no agent was an open call's. If the restore has failed that call unsent, it has given the key up.
  local call = request.agent == '\t' and load(id)
  if call and call.attempt == 0 then
    write_key(digest, nil)
  else
    retain_key(digest, request.agent, id, request.time)
  end
end
