-- Replaces the manifest of tools, or that of skills.
-- Given: registry, subject ('tools' or 'skills'), replaces (the stamp that it read), manifest, stamp, generation,
--   digests (of the content that it uses). For tools also policy_stamp, servers (a line each), by, and if the policy
--   is new: policy, policy_fields ({the hash where they are staged, their number}), policy_changes?.
-- Changes: the manifest, which content is in use, the policy, and the set of servers. Tells the readers.
-- Replies: 1; or 0 if this registry doesn't lead, the manifest is no longer `replaces`, or what was staged is missing.
-- needs: catalog/lib/policy_fields catalog/lib/servers catalog/lib/storing calls/lib/parking storage/lib/logs

local function set_of(words)
  local set = {}
  for word in (words or ''):gmatch('%S+') do
    set[word] = true
  end
  return set
end

-- Returns what a hash keeps of its new document. A large one is kept as content, by its stamp, and the hash has ''.
local function swap_document(name, stamp, given)
  local is_large = type(given) == 'table'
  if is_large then
    store_content(stamp, given)
  end
  swap_content(name, redis.call('HGET', name, 'stamp'), is_large and stamp)
  remeasure(name)
  return is_large and '' or given
end

local function publish_policy(request)
  local document = swap_document(key.policy, request.policy_stamp, request.policy)
  swap_policy_fields(request.policy_fields, request.policy_stamp, 'document', document)
  if request.policy_changes then
    append(LOGS.audit, '', cmsgpack.pack({type = 'policy_changed', by = request.by, changes = request.policy_changes}))
    emit({type = 'policy_changed'})
  end
  start_unparking()
end

local function run(request)
  local name = request.subject == 'tools' and key.catalog or key.skills
  local current = read_hash(name, {'stamp', 'generation', 'digests'})
  if redis.call('GET', key.registry) ~= request.registry or (current.stamp or '') ~= request.replaces then
    return 0
  end
  local is_new_policy = request.policy_stamp and policy('stamp') ~= request.policy_stamp
  if not has_arrived(request.manifest)
    or is_new_policy and not (has_arrived(request.policy) and has_arrived(request.policy_fields)) then
    return 0
  end
  local digests, before = set_of(request.digests), set_of(current.digests)
  for digest in pairs(digests) do
    if not before[digest] and not is_whole(digest) then
      return 0
    end
  end
  for digest in pairs(digests) do
    if not before[digest] then
      use_content(digest, request.subject)
    end
  end
  for digest in pairs(before) do
    if not digests[digest] then
      leave_content(digest, request.subject)
    end
  end
  redis.call(
    'HSET', name, 'manifest', swap_document(name, request.stamp, request.manifest), 'stamp', request.stamp,
    'generation', request.generation, 'digests', request.digests
  )
  if is_new_policy then
    publish_policy(request)
  end
  if request.servers then
    set_servers(request.servers)
  end
  if tonumber(current.generation or 0) ~= request.generation then
    emit({type = request.subject .. '_changed', generation = request.generation})
  end
  publish(key.catalog_channel, '')
  return 1
end
