"""A client's calls, 256 in flight and alone, beside stock Celery and the SDK's client in process."""

from contextlib import AsyncExitStack
from functools import partial

from benchmarks import chart
from benchmarks.contenders import IN_FLIGHT, with_sdk, with_stock_celery, with_toolq
from benchmarks.measuring import checked, interleaved, load, throughput_and_latency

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
WITH_POLICY = "toolq, with policy"
CONTENDERS = {
    "toolq": with_toolq,
    WITH_POLICY: partial(with_toolq, agents=AGENTS),
    "stock Celery": with_stock_celery,
    "SDK in process": with_sdk,
}


async def run(folder):
    async with AsyncExitStack() as stack:
        rounds = {}
        for name, start in CONTENDERS.items():
            (own := folder / str(len(rounds))).mkdir()
            call, pids, redis = await stack.enter_async_context(start(own))
            await checked(call)
            await load(call, 1, IN_FLIGHT)
            rounds[name] = partial(throughput_and_latency, call, IN_FLIGHT, pids, redis)
        figures = await interleaved(rounds)
    shown = {name: (own["calls/s"], own["lone median ms"]) for name, own in figures.items() if name != WITH_POLICY}
    chart.PANELS["From Python"] = shown

    def ratio(figure, peer, ours="toolq"):
        return figures[ours][figure] / figures[peer][figure]

    return [
        ("calls/s, over stock Celery's", ratio("calls/s", "stock Celery"), ">=", 8),
        ("calls/s, over the SDK's in process", ratio("calls/s", "SDK in process"), ">=", 1),
        ("a lone call's median, over stock Celery's", ratio("lone median ms", "stock Celery"), "<=", 0.4),
        ("calls/s with an `agents` block, over those without", ratio("calls/s", "toolq", WITH_POLICY), ">=", 0.9),
    ]
