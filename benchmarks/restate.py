"""A client's calls beside Restate's. Restate syncs its log before it answers, so toolq's Redis does too."""

from functools import partial

from benchmarks.contenders import compare, with_toolq
from benchmarks.engines import with_restate
from tests.support.harness import DURABLE as ALWAYS_SYNCED


async def run(folder):
    contenders = {"toolq": partial(with_toolq, redis_options=ALWAYS_SYNCED), "Restate": with_restate}
    ours, theirs = (await compare(folder, contenders)).values()
    return [
        ("calls/s, over Restate's", ours.over(theirs), None, None),
        ("a lone call's median, over Restate's", ours.over(theirs, "lone median ms"), None, None),
    ]
