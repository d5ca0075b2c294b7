"""Every key and channel that toolq uses, with its type and its lifetime. Scripts have them as `key.NAME`."""

import re

from toolq_core.errors import UsageError

FORMAT = 2

# Celery keeps one list per priority step, the first under the queue's own name.
PRIORITY_STEPS = (0, 3, 6, 9)
PRIORITY_SEPARATOR = "\x06\x16"
QUEUE_PREFIX = "toolq."
# The upper bounds of the histograms' buckets.
BUCKETS_MS = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000)


class Key(str):
    """The name of a key or a channel, as on a plain Redis. On a Cluster, a link adds its hash tag when it sends one."""

    __slots__ = ()

    def __add__(self, rest: str) -> "Key":
        return Key(f"{self}{rest}")


class Keys:
    """A comment that starts with `+` marks a prefix, and says what is appended to it to make a key.

    "Retained" keys are deleted by storage/lib/retention.lua, by their age or to stay within the budget. "Disposable"
    ones may also be deleted before their time, when the budget is full.

    On a Cluster, each partition has its own keys for calls, leases, logs and the budget, and copies of the policy, the
    pauses and the reports. All the others are only in the home.
    """

    def __init__(self, namespace: str = "", tag: str = "") -> None:
        if not re.fullmatch(r"[\w.:-]{0,64}", namespace, re.ASCII):
            raise UsageError(f"The namespace {namespace!r} may hold up to 64 letters, digits and . : _ -")
        # Celery's backend adds a separator to a prefix that lacks one, but its transport doesn't, so add it for both.
        self.prefix = prefix = namespace + ":" if namespace[-1:].isalnum() else namespace
        start = Key(prefix + tag)
        own = start + "toolq:"

        # String: the version of this layout. Permanent.
        self.format = own + "format"
        # Hash: how far the upgrade from an older format has got. Deleted when it is done.
        self.upgrade = own + "upgrade"
        # String: the token of the restore that is under way, or was cut short. Deleted when one is done.
        self.restoring = own + "restoring"
        # String: set while a backup reads the calls, so that they keep their continuations. Expires in a minute.
        self.backing_up = own + "backing-up"
        # String: when the restore that made this fleet began. Permanent.
        self.restored = own + "restored"
        # String, where format 1 has a set, so that the sweep of an old process fails. Permanent after an upgrade.
        self.old_sweep_stop = own + "resuming"
        # String: the retention settings as JSON, from the registry. Permanent.
        self.retention = own + "retention"
        # Hash: the policy from the registry, its stamp, and the quotas and switches that scripts read. Permanent.
        self.policy = own + "policy"
        # Hash: a pinned server to the digest of its accepted tool list. Kept until it is listed without `pin`.
        self.pins = own + "pins"
        # Hash: a salt, and for each agent, short salted marks of the tokens that gateways last took from it, and of
        # their config's path. An agent's field goes with its last token.
        self.token_marks = own + "token-marks"
        # Sorted set of `server NAME` and `agent NAME`, by when it resumed (kept a day), or infinity while it is paused.
        self.pauses = own + "pauses"
        # String: a time that rises with each change of the pauses, so that no copy replaces a newer one. Permanent.
        self.pauses_version = own + "pauses-version"
        # On a Cluster. A string: the number of partitions. And a hash: a server to its partition. Both are permanent,
        # and the hash has at most 10,000 servers. ` stray` follows the partition of one that only a message has named.
        self.partitions = own + "partitions"
        self.placements = own + "placements"
        # + partition. Hash, in the home: the registry's copy of the numbers of open calls of up to 1,000 agents, and
        # as many users, that have a maxPending. Deleted when there are none.
        self.pending_copy = own + "pending-copy:"
        # String: recent samples of the master's replication offset. Expires a day after the last replica has gone.
        self.offsets = own + "offsets"
        # Never exists. A script on a Cluster names it, so that Redis holds the script back while its slot migrates.
        self.absent = own + "absent"
        # + span + `:` + agent or server. Sorted sets of the calls that count against a rate. Bounded by its count.
        self.agent_rate = own + "agent-rate:"
        self.server_rate = own + "server-rate:"
        # + span + `:` + agent + tab + user. The same for a user's rate. Expires when its last call stops counting.
        self.user_rate = own + "user-rate:"
        # Sorted set of those keys, by expiry. Bounded by a share of the budget, and expires with the last.
        self.user_rates = own + "user-rates"

        # + server (+ priority). List of Celery's messages that have no record yet. Emptied by workers and the registry.
        self.inlet = start + QUEUE_PREFIX
        # Hash: a slot, to the mark of the last message that left an inlet of that slot. Permanent; 256 fields.
        # If Celery has a Redis of its own, each inlet has a field instead.
        self.inlet_marks = own + "inlet-marks"
        # + server, lease or nothing, class, agent and any user, with tabs between. List of the ids of waiting calls.
        # Bounded by maxQueued, and emptied by the queue timeout.
        self.lane = own + "lane:"
        # + the same, up to the user. Sorted set of the lanes of an agent that has users, by turn. Emptied with them.
        self.bundle = own + "bundle:"
        # + server (+ tab + lease). Sorted set of the lanes and bundles that have calls, by turn. Emptied with them.
        self.queue = own + "queue:"
        # Sorted set, by name, of the lanes of paused agents, which are in no queue. Emptied with them.
        self.parked = own + "parked-lanes"
        # Set of the lanes that have ids of ended calls deep inside. Emptied as those are cleared.
        self.littered = own + "littered"

        # + id. String: a call's record. Retained from its final state.
        self.record = own + "record:"
        # + name + `:` + id. String: a payload that doesn't fit in the record, or a script's encrypted checkpoint. Goes
        # with the record, or before it.
        self.payload = own + "payload:"
        # + id. String: the outcome in Celery's format, and the only copy of a result. Goes with the record.
        self.outcome = start + "celery-task-meta-"
        # + id. Celery's own strings, lists and sorted sets, of the parts of a group or a chord. Celery expires them.
        self.group = start + "celery-taskset-meta-"
        # + a random name or a digest. A large string or hash, until a script renames it. Expires in a minute.
        self.staged = own + "staged:"
        # Sorted set of every call that is open or in the outbox, by when the sweep must next look at it.
        self.open = own + "open"
        # Hash: the numbers and bytes of those calls, in all and by agent, user and server. Deleted at none.
        self.open_counts = own + "open-counts"
        # Sorted sets, by age, of the calls that wait for approval, and of the interrupted ones that nobody has
        # retried or dismissed. An entry goes with its state or its record.
        self.held = own + "held"
        self.interrupted = own + "interrupted"
        # Sorted set of final calls whose continuation or large outcome has yet to be sent, or that keep steps or are
        # kept by a parent. Each leaves it when that is over.
        self.outbox = own + "sequels"
        # + server. List of its last 100 failed or interrupted calls. Expires resultsMs after the last.
        self.failures = own + "failures:"
        # Hash: the digest of an agent, a user and an idempotency key, to a fingerprint, an id and a mark of the server.
        # Each field is retained.
        self.keys = own + "idempotency"
        # Sorted set of the cancellations of calls that have no record yet, by expiry: in a day, or keysMs if less.
        self.revoked = own + "revocations"
        # Hash: an open call's id, to what is wrong with it. Emptied as they are set aside.
        self.damaged_calls = own + "damaged-calls"

        # String: the bytes of each kind of data, and the scripts' marks. Permanent.
        self.usage = own + "usage"
        # + kind + `:` + agent. List of the agent's retained calls or keys, in the order of their ends.
        self.retained = own + "retained:"
        # + kind. Sorted sets of the agents that have such a list: by its bytes, and by its oldest entry.
        self.holdings = own + "holdings:"
        self.oldest = own + "oldest:"
        # + log. List of the log's segments, by which it is trimmed. Bounded with the log.
        self.segments = own + "segments:"
        # For the keys that belong to no call. A hash of their sizes; a sorted set of those to measure, by when; and one
        # of the disposable ones, by their last write. An entry goes with its key.
        self.sizes = own + "sizes"
        self.unmeasured = own + "unmeasured"
        self.disposable = own + "disposable"

        # + id. Hash: the session of an MCP client of a 2025 revision: its agent, user, server, capabilities and
        # revision (`terms`), log level, subscriptions and open requests. Disposable, and expires after an idle day.
        # + id + space + request. String: a cancellation that overtook its request. Expires in 10 s.
        self.mcp_session = own + "client-session:"
        # + agent. Sorted set of the agent's MCP client sessions, by expiry. Keeps at most 10,000.
        # + agent + tab + user. The same, of those that it opened for one user. Keeps at most 200.
        self.mcp_sessions = own + "client-sessions:"
        # + digest of agent, user, name and server. Hash: the lease that hosts a session and its connection id
        # (`opening`), or why it was lost and on which server. Deleted when it is closed; a lost one is retained, for
        # interruptedMs.
        self.session = own + "session:"
        # + the same digest. List of the session's open calls, in order. At most 1,000.
        self.session_calls = own + "session-calls:"
        # + server + tab + agent (+ tab + user, or nothing for all users). Set of its sessions that workers host.
        # Emptied with them.
        self.agent_sessions = own + "agent-sessions:"
        # + server. Sorted set of the URIs that clients subscribe to, by expiry. Expires in a minute unless renewed.
        self.watched = own + "watched:"
        # + server. Sorted set of digests of the URIs that its results link to, by time. Keeps 20,000, for a day.
        self.linked_resources = own + "linked-resources:"

        # Hash: a kind, a server or a secret's name, and a user, to an encrypted login or secret. Each is kept until it
        # is removed, and is never evicted. New ones are refused past a quarter of the budget.
        self.credentials = own + "credentials"
        # + digest. String: an encrypted step of a login that is under way. Expires in minutes.
        self.login_step = own + "login-step:"
        # Sorted set of those digests, by expiry. Keeps at most 20,000, and expires with the last.
        self.login_steps = own + "login-steps"

        # Sorted set of workers' leases, by expiry; 0 while one is being recovered. Emptied by recovery.
        self.leases = own + "leases"
        # + lease. Sets of the calls that it holds, and of the sessions that it hosts. Deleted with the lease.
        self.taken = own + "taken:"
        self.hosted = own + "hosted:"
        # + server. Hash: lease to its latest number of free slots, or of free sessions. Deleted with the leases.
        self.capacity = own + "rooms:"
        # + server. Hash: each lease that stands by for a hand-over, to its policy's stamp. Deleted with the leases.
        self.standby = own + "standby:"
        # + lease. Hash: server to the worker's report on it. Deleted with the lease.
        self.reports = own + "reports:"
        # + lease. Hash: server to the digest of its tool list. Deleted with the lease.
        self.digests = own + "digests:"
        # Hash: when the sweep last ran, and until when it leaves expired leases alone after an outage. Permanent.
        self.last_sweep = own + "pulse"

        # + digest. Hash: a tool list, a part of the skills' index, a skill, one of its files, a page of a push, or a
        # large manifest or policy. It has the bytes, whole or in numbered pieces, when a list was first stored, and the
        # digests that it refers to. Collected seconds after its last user has gone.
        self.content = own + "content:"
        # Sorted set of the digests that may have no user, by when they are collected if so. Emptied then.
        self.unused_content = own + "unused-content"
        # + digest. Set of the reports, manifests, pushes and other contents that use it.
        self.content_users = own + "content-users:"
        # Hashes: the manifest of tools and that of skills, each with its stamp, generation and digests. Permanent.
        self.catalog = own + "catalog"
        self.skills = own + "skills"
        # Hash: `SCOPE/NAME` to the digest and the entry of a pushed skill. Kept until removed; at most 100,000.
        self.pushed = own + "pushed"
        # List of the digests of an accepted push's pages. Emptied as they are written, before the next push.
        self.push_pages = own + "push-pages"
        # String: set while a registry reads the pushed skills, to hold pushes back. Expires in a second.
        self.reading_pushed = own + "reading-pushed"
        # String: changes with every push and removal. Permanent.
        self.pushes = own + "pushes"
        # String: the id of the registry that may publish; in a partition, that one has just been here. Expires in
        # seconds.
        self.registry = own + "registry"

        # Set of the servers that the manifest names. Permanent.
        self.servers = own + "servers"
        # + server, or nothing for unknown servers. Hash: the counters behind the metrics. Deleted with its server.
        self.counters = own + "counters:"
        # Streams: an item for each final state, change of policy and operator's action; and one for each refused call.
        # Each is bounded by auditEntries and by the budget.
        self.audit = own + "audit"
        self.refusals = own + "refusals"
        # String: what the leading registry says of the history, as JSON. Deleted by one that keeps no history.
        self.history = own + "history"
        # Stream of events. Keeps about the last 20,000, within the budget.
        self.events = own + "events"
        # Stream of the events that webhooks send on. Keeps about the last 100,000, within the budget.
        self.notices = own + "notices"
        # Hash: the digest of a webhook's URL, to how far it has got. A field goes with its webhook.
        self.webhooks = own + "webhooks"
        # Hash: `down SERVER` or `withheld SERVER`, while that holds and has been told. A field goes with its server.
        self.conditions = own + "conditions"
        # Stream of inlets' entries that weren't calls, each with the reason. Keeps the last 200. Disposable.
        self.malformed = own + "malformed"
        # Stream of the damage that scripts have found. Keeps the last 100, for a week.
        self.damaged = own + "damaged"
        # Sorted set of the processes that have refused a config, each with its error, by expiry. Keeps at most 1,000,
        # and expires in seconds unless they renew it.
        self.refused_configs = own + "refused-configs"
        # + server. Stream of its stderr lines. Keeps about the last 1,000, for a day.
        self.logs = own + "logs:"

        # + client id. Channel: the updates and outcomes of the calls that this client waits for, or the
        # answers to its searches.
        self.client_channel = own + "to-client:"
        # + a worker's inbox id, which is its lease up to the dot. Channel: commands for that worker.
        self.inbox_channel = own + "to-worker:"
        # + the same. Channel: the calls that are handed over to it.
        self.handover_channel = own + "for-worker:"
        # Channel: a report changed.
        self.reports_channel = own + "to-registry"
        # Channel: a search's query, for the registry's embedding model.
        self.search_channel = own + "to-search"
        # Channel: a server's prompts or resources changed, or an MCP client's session did.
        self.changes_channel = own + "to-gateways"
        # Channel: the manifest changed.
        self.catalog_channel = own + "to-readers"

    def inlets(self, server: str) -> list[Key]:
        first = self.inlet + server
        return [first + f"{PRIORITY_SEPARATOR}{step}" if step else first for step in PRIORITY_STEPS]

    def server_of(self, name: bytes) -> str:
        """The server that an inlet or a queue belongs to."""
        text = re.sub(rf"^({re.escape(self.prefix)})\{{\w+}}", r"\1", name.decode(errors="replace"))
        return text.removeprefix(self.queue).removeprefix(self.inlet).partition(PRIORITY_SEPARATOR)[0]

    def payload_key(self, call_id: str, name: str) -> Key:
        return self.payload + f"{name}:{call_id}"
