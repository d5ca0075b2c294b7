-- Takes one step of a gateway's report of its agents' tokens.
-- Given: one of: salt (to use if there is none yet); agent, source, marks (with spaces between; '' if the gateway has
--   no token for the agent) and by; is_complete (the report has ended).
-- Changes: stores the marks. Audits a difference, unless no report has been completed yet.
-- Replies: the salt, if given one.
-- needs: storage/lib/logs storage/lib/measuring

local function count_missing(marks, among)
  local count = 0
  for mark in marks:gmatch('%x+') do
    count = count + (among:find(mark, 1, true) and 0 or 1)
  end
  return count
end

local function note_marks(request)
  local field, marks = 'agent ' .. request.agent, request.marks
  local source, before = (redis.call('HGET', key.token_marks, field) or ' '):match('^(%x*) (.*)')
  if marks == '' and source ~= request.source then
    return
  end
  set_or_delete(key.token_marks, field, marks ~= '' and request.source .. ' ' .. marks or nil)
  if marks ~= before and redis.call('HEXISTS', key.token_marks, 'complete') == 1 then
    append(LOGS.audit, '', cmsgpack.pack({
      type = 'tokens_changed', by = request.by, agent = request.agent,
      added = count_missing(marks, before or ''), removed = count_missing(before or '', marks),
      remaining = count_missing(marks, ''),
    }))
  end
end

local function run(request)
  remeasure(key.token_marks)
  if request.salt then
    redis.call('HSETNX', key.token_marks, 'salt', request.salt)
    return redis.call('HGET', key.token_marks, 'salt')
  elseif request.is_complete then
    redis.call('HSET', key.token_marks, 'complete', '1')
  else
    note_marks(request)
  end
end
