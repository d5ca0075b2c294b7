-- A call's record as text, and reading and writing that text. calls/record.py says what each field means.
-- Each field costs Lua time at every step, so a record has three tiers, with a zero byte after each part:
-- * The fields that nearly every call has come in a fixed order. Those that a take or a claim changes are first, so
--   these two steps can leave the rest unread.
-- * `common` is a JSON object of what many calls have alike, such as the server and the agent. A run decodes it once.
-- * Last comes a JSON object of any other fields, if there are some. Lua passes on those that it doesn't know.
-- The first tier has only JSON, digests and checked names, which hold no zero byte. There, an absent field is falsy.

local packed_records = {}

local function fetch(ids)
  local names = {}
  for index = 1, #ids do
    names[index] = key.record .. ids[index]
  end
  local found = names[1] and redis.call('MGET', unpack(names))
  for index = 1, #ids do
    local id = ids[index]
    if packed_records[id] == nil then
      packed_records[id] = found[index]
    end
  end
end

-- The first read fetches the records of the whole batch.
local has_fetched
local function packed_record(id)
  if packed_records[id] == nil then
    local ids, count = {id}, 1
    for index = 1, has_fetched and 0 or #requests do
      local other = requests[index].id
      if other and other ~= id then
        ids[count + 1], count = other, count + 1
      end
    end
    has_fetched = true
    fetch(ids)
  end
  return packed_records[id]
end

local function write_record(id, packed)
  strings[key.record .. id], packed_records[id] = packed, packed
end

-- `numbers[text]` is the opposite of `digits[number]`. Both turn an absent field, which is false, into its text.
local numbers = setmetatable({[''] = false}, {__index = function(known, text)
  known[text] = text + 0
  return known[text]
end})
digits[false] = ''

-- The part that a take changes: the lane, the lease, the delivery number and the deadline. Like the next
-- one, it is unpacked as text, with the position of what follows it.
local function unpack_delivery(packed)
  return struct.unpack('ssss', packed)
end

local function pack_delivery(lane, lease, deliveries, deadline)
  return lane .. '\0' .. lease .. '\0' .. deliveries .. '\0' .. deadline .. '\0'
end

-- The part that a claim changes: the state, the attempt, the start, the worker, whether the call is repeatable, and the
-- tool's summary. `common` follows it.
local function unpack_claim(packed, start)
  return struct.unpack('sssssss', packed, start)
end

local function pack_claim(state, attempt, started, worker, is_repeatable, summary, common)
  return state .. '\0' .. attempt .. '\0' .. started .. '\0' .. worker .. (is_repeatable and '\0001\0' or '\0\0')
    .. summary .. '\0' .. common .. '\0'
end

local IN_ORDER = {
  lane = true, lease = true, deliveries = true, deadline = true, state = true, attempt = true, started = true,
  worker = true, repeatable = true, summary = true, common = true, created = true, finished = true, generation = true,
  outcome_bytes = true, waiters = true, owner = true, key = true, digest = true, arguments = true, id = true,
  has_others = true,
}

local function set_other(call, name, value)
  if value ~= nil then
    rawset(call, name, value)
    call.has_others = call.has_others or not IN_ORDER[name]
  end
end

-- By its `common`, a call's metatable. So the common fields read as its own, and setting an unusual one is noticed.
local commons = setmetatable({}, {__index = function(known, text)
  local fields = cjson.decode(text)
  assert(type(fields.server) == 'string' and type(fields.tool) == 'string' and type(fields.agent or '') == 'string')
  assert(not fields.user or type(fields.user) == 'string')
  known[text] = {__index = fields, __newindex = set_other}
  return known[text]
end})

local function unpack_call(id, packed)
  local lane, lease, deliveries, deadline, state, attempt, started, worker, repeatable, summary, common, created,
    finished, generation, outcome_bytes, waiters, owner, digest_of_key, digest, arguments, rest =
    struct.unpack('ssssssssssssssssssss', packed)
  local call = setmetatable({
    id = id, lane = lane ~= '' and lane, lease = lease ~= '' and lease, deliveries = numbers[deliveries],
    deadline = numbers[deadline], state = state, attempt = numbers[attempt], started = numbers[started],
    worker = worker ~= '' and worker, repeatable = repeatable ~= '', summary = summary ~= '' and summary,
    common = common, created = numbers[created], finished = numbers[finished], generation = numbers[generation],
    outcome_bytes = numbers[outcome_bytes], waiters = waiters ~= '' and waiters, owner = owner ~= '' and owner or nil,
    key = digest_of_key ~= '' and digest_of_key, digest = digest ~= '' and digest,
    arguments = arguments ~= '' and arguments, has_others = false,
  }, commons[common])
  if rest <= #packed then
    for name, value in pairs(cjson.decode(packed:sub(rest))) do
      call[name] = value
    end
  end
  return call
end

local PAYLOADS = {context = true, approved = true, continuation = true, apart = true}

local function pack_others(call, is_bare)
  local others = {}
  for name, value in pairs(call) do
    if not IN_ORDER[name] and not (is_bare and PAYLOADS[name]) then
      others[name] = value or nil
    end
  end
  return next(others) and cjson.encode(others) or ''
end

-- With `is_bare`, the call's payloads are left out.
local function pack(call, is_bare)
  return (call.lane or '') .. '\0' .. (call.lease or '') .. '\0' .. digits[call.deliveries or false]
    .. '\0' .. digits[call.deadline or false] .. '\0' .. call.state .. '\0' .. digits[call.attempt]
    .. '\0' .. digits[call.started or false] .. '\0' .. (call.worker or '') .. (call.repeatable and '\0001\0' or '\0\0')
    .. (call.summary or '') .. '\0' .. call.common .. '\0' .. digits[call.created]
    .. '\0' .. digits[call.finished or false] .. '\0' .. digits[call.generation or false]
    .. '\0' .. digits[call.outcome_bytes or false] .. '\0' .. (call.waiters or '') .. '\0' .. (call.owner or '')
    .. '\0' .. (call.key or '') .. '\0' .. (call.digest or '') .. '\0' .. (not is_bare and call.arguments or '')
    .. '\0' .. (call.has_others and pack_others(call, is_bare) or '')
end

-- Makes a new call of its caller's fields. Without `common` among them, they must have the server and the tool.
local function make_call(id, fields)
  local common = fields.common
    or cjson.encode({server = fields.server, tool = fields.tool, agent = fields.agent, user = fields.user})
  local call = setmetatable({
    id = id, lane = false, lease = false, deliveries = false, deadline = false, state = 'queued', attempt = 0,
    started = false, summary = false, common = common, created = now, waiters = false, key = false, digest = false,
    arguments = false, has_others = false,
  }, commons[common])
  for name, value in pairs(fields) do
    if call[name] ~= value then
      call[name] = value
    end
  end
  return call
end
