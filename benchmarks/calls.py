"""A client's calls, 256 in flight and alone, beside BullMQ, stock Celery and the SDK's client in process."""

from functools import partial

from benchmarks import chart
from benchmarks.contenders import EVERYSEC, NO_LOG, compare, with_sdk, with_stock_celery, with_toolq
from benchmarks.engines import with_bullmq

# Every kind of check is made, and no limit is reached.
AGENTS = {
    "base": {"allow": [f"mcp__other{number}__*" for number in range(20)], "deny": ["*__delete_*", "*__drop_*"]},
    "bench": {
        "extends": "base",
        "allow": ["mcp__echo__*"],
        "risks": ["read", "execute"],
        "requireApproval": ["*__commit"],
        "rate": "1000000/s",
        "maxPending": 1000,
    },
}
EVERYTHING = {"agents": AGENTS, "history": {"url": "sqlite:///history.db"}, "retention": {"keysMs": 60_000}}
ON_A_REDIS = {"toolq": with_toolq, "BullMQ": with_bullmq, "stock Celery": with_stock_celery}
VARIANTS = {
    "with policy": partial(with_toolq, agents=AGENTS),
    "keyed, with all": partial(with_toolq, is_keyed=True, **EVERYTHING),
}
# The label, the figure, whose it is, whose it is divided by, and the target.
RATIOS = [
    ("calls/s, over BullMQ's", "calls/s", "toolq", "BullMQ", ">=", 1.5),
    ("calls/s, over stock Celery's", "calls/s", "toolq", "stock Celery", ">=", 15),
    ("calls/s, over the SDK's in process", "calls/s", "toolq", "SDK in process", ">=", 1.75),
    ("a lone call's median, over stock Celery's", "lone median ms", "toolq", "stock Celery", "<=", 0.4),
]
RATIOS_OF_VARIANTS = [
    ("calls/s with an `agents` block, over those without", "calls/s", "with policy", "toolq", ">=", 0.9),
    ("calls/s with that, keys and a history, over plain ones", "calls/s", "keyed, with all", "toolq", ">=", 0.8),
]


async def run(folder):
    """The targets are for a Redis with no append-only log."""
    bare = await measure(folder / "bare", ON_A_REDIS | VARIANTS, NO_LOG)
    print("\nWith the append-only log:")
    logged = await measure(folder / "logged", ON_A_REDIS, EVERYSEC)
    shown = {name: (own["calls/s"], own["lone median ms"]) for name, own in bare.items() if name not in VARIANTS}
    chart.PANELS["From a client"] = shown
    return [
        *(
            (label, bare[ours].over(bare[peer], figure), *target)
            for label, figure, ours, peer, *target in RATIOS + RATIOS_OF_VARIANTS
        ),
        *(
            (f"with the log: {label}", logged[ours].over(logged[peer], figure), None, None)
            for label, figure, ours, peer, *_ in RATIOS
        ),
    ]


async def measure(folder, contenders, redis_options):
    on_redis = {name: partial(start, redis_options=redis_options) for name, start in contenders.items()}
    return await compare(folder, on_redis | {"SDK in process": with_sdk})
