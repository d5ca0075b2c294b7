-- needs: tool_lists
-- Replaces the manifest whole, if the leader made it from the current one and all its lists still exist.

local function set_of(words)
  local set = {}
  for word in (words or ''):gmatch('%S+') do
    set[word] = true
  end
  return set
end

local function run(request)
  local current = read_hash(key.catalog, {'stamp', 'generation', 'digests'})
  if redis.call('GET', key.registry) ~= request.registry or (current.stamp or '') ~= request.replaces then
    return 0
  end
  local digests = set_of(request.digests)
  for digest in pairs(digests) do
    if redis.call('EXISTS', key.tool_list .. digest) == 0 then
      return 0
    end
  end
  for digest in pairs(digests) do
    swap_tool_list('manifest', nil, digest)
  end
  for digest in pairs(set_of(current.digests)) do
    swap_tool_list('manifest', digest, digests[digest] and digest)
  end
  redis.call(
    'HSET', key.catalog, 'manifest', request.manifest, 'stamp', redis.sha1hex(request.manifest),
    'generation', request.generation, 'digests', request.digests
  )
  if current.generation ~= request.generation then
    emit('tools_changed', 'generation', request.generation)
  end
  redis.call('PUBLISH', key.catalog_channel, '')
  return 1
end
