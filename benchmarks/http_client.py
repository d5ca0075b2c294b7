"""The client through a gateway, 256 calls in flight and alone, beside the same client on Redis."""

from functools import partial

from benchmarks.contenders import compare, with_toolq

AGENTS = {"bench": {"allow": ["*"], "token": "token-of-bench"}}


async def run(folder):
    on_redis = partial(with_toolq, agents=AGENTS)
    figures = await compare(folder, {"Redis": on_redis, "HTTP": partial(on_redis, token="token-of-bench")})

    def ratio(figure):
        return figures["HTTP"].over(figures["Redis"], figure)

    return [
        ("calls/s over HTTP, over those on Redis", ratio("calls/s"), ">=", 0.6),
        ("a lone call's median over HTTP, over that on Redis", ratio("lone median ms"), None, None),
    ]
