"""The client through a gateway, 256 calls in flight and alone, beside the same client on Redis."""

from contextlib import AsyncExitStack
from functools import partial

from benchmarks.contenders import IN_FLIGHT, with_toolq
from benchmarks.measuring import checked, interleaved, load, throughput_and_latency

AGENTS = {"bench": {"allow": ["*"], "token": "token-of-bench"}}


async def run(folder):
    async with AsyncExitStack() as stack:
        rounds = {}
        for name, token in {"Redis": None, "HTTP": "token-of-bench"}.items():
            (own := folder / name).mkdir()
            call, pids, redis = await stack.enter_async_context(with_toolq(own, token, agents=AGENTS))
            await checked(call)
            await load(call, 1, IN_FLIGHT)
            rounds[name] = partial(throughput_and_latency, call, IN_FLIGHT, pids, redis)
        figures = await interleaved(rounds)

    def ratio(figure):
        return figures["HTTP"][figure] / figures["Redis"][figure]

    return [
        ("calls/s over HTTP, over those on Redis", ratio("calls/s"), ">=", 0.6),
        ("a lone call's median over HTTP, over that on Redis", ratio("lone median ms"), None, None),
    ]
