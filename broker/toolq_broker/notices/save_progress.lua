-- Stores how far a webhook has got.
-- Given: registry, webhook (its id), progress? (without it, forget the webhook).
-- Changes: that, if this registry leads.
-- Replies: 1, or nil if it doesn't lead.
-- needs: storage/lib/measuring

local function run(request)
  if redis.call('GET', key.registry) == request.registry then
    set_or_delete(key.webhooks, request.webhook, request.progress)
    remeasure(key.webhooks)
    return 1
  end
end
