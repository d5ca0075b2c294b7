-- Reads how much of the budget is used.
-- Given: nothing.
-- Changes: nothing.
-- Replies: the fields of usage.py's `Usage`, as MessagePack.
-- needs: storage/lib/budget

local function run()
  local totals = usage()
  return cmsgpack.pack({
    budget = retention().max_bytes,
    shares = {
      keys = math.ceil(room() * KEYS_SHARE), open = math.ceil(open_share()),
      interrupted = math.ceil(room() * INTERRUPTED_SHARE),
    },
    bytes = {
      open = open_counts.bytes, results = totals.results + totals.keyed + totals.oversize, keys = totals.keys,
      interrupted = totals.interrupted, audit = totals.audit + totals.refusals,
      events = totals.events + totals.notices,
      catalog = totals.permanent, other = totals.disposable + totals.sessions,
    },
  })
end
