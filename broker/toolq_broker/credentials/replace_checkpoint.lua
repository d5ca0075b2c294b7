-- Replaces a call's checkpoint with the same one under another key.
-- Given: id, checkpoints (the record's count when the checkpoint was read), checkpoint.
-- Changes: the checkpoint, unless the call has saved another or has ended since.
-- Replies: 1 if it was replaced, else 0.
-- needs: calls/lib/payloads

local function run(request)
  local call = load(request.id)
  if not call or not has_apart(call, 'checkpoint') or call.checkpoints ~= request.checkpoints then
    return 0
  end
  attach(call, 'checkpoint', request.checkpoint, true)
  save(call)
  return 1
end
