-- The manifest with the lists that the reader lacks, in one step, so that it never sees half a generation.
-- A reader that is up to date gets only the stamp.

local function run(request)
  local stamp = redis.call('HGET', key.catalog, 'stamp') or ''
  if stamp == '' or stamp == request.stamp then
    return {stamp}
  end
  local catalog, lists = read_hash(key.catalog, {'manifest', 'digests'}), {}
  for digest in catalog.digests:gmatch('%S+') do
    if not request.known:find(digest, 1, true) then
      lists[#lists + 1] = {digest, redis.call('HGET', key.tool_list .. digest, 'tools')}
    end
  end
  return {stamp, catalog.manifest, lists}
end
