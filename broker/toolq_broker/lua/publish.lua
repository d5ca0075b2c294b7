-- needs: content
-- Replaces a manifest whole, if the leader made it from the current one and all its content is there.

local function set_of(words)
  local set = {}
  for word in (words or ''):gmatch('%S+') do
    set[word] = true
  end
  return set
end

local function run(request)
  local name = request.subject == 'tools' and key.catalog or key.skills
  local current = read_hash(name, {'stamp', 'generation', 'digests'})
  if redis.call('GET', key.registry) ~= request.registry or (current.stamp or '') ~= request.replaces then
    return 0
  end
  local digests = set_of(request.digests)
  for digest in pairs(digests) do
    if not is_whole(digest) then
      return 0
    end
  end
  for digest in pairs(digests) do
    use_content(digest, request.subject)
  end
  for digest in pairs(set_of(current.digests)) do
    if not digests[digest] then
      leave_content(digest, request.subject)
    end
  end
  redis.call(
    'HSET', name, 'manifest', request.manifest, 'stamp', redis.sha1hex(request.manifest),
    'generation', request.generation, 'digests', request.digests
  )
  if (current.generation or '0') ~= request.generation then
    emit(request.subject .. '_changed', 'generation', request.generation)
  end
  redis.call('PUBLISH', key.catalog_channel, '')
  return 1
end
