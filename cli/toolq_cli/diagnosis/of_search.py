"""Checks that the embedding model, if the config names one, takes part in searches."""

from contextlib import aclosing

from toolq_broker.catalog.similarities import SimilarityMeter
from toolq_broker.catalog.skills import SkillCache
from toolq_broker.redis.link import Link
from toolq_cli.diagnosis.finding import Finding
from toolq_core.fleet import Manifest


async def check(link: Link, manifest: Manifest) -> list[Finding]:
    if not (model := manifest.search):
        return []
    if model.problem:
        problem = f"It goes by words, because {model.name} can't be loaded: {model.problem}"
        return [Finding("warn", "search", problem, "Mend that, or `search.model`. The registry keeps trying.")]
    if not model.is_ready:
        return [Finding("warn", "search", f"It goes by words while the registry loads {model.name}.")]
    async with aclosing(SimilarityMeter(link)) as meter:
        measurement = await meter.measure(manifest, "a test")
    if not measurement.number:
        problem = f"It goes by words, because no registry answers for {model.name}."
        return [Finding("warn", "search", problem, "See that one runs, and read its log.")]
    await (skills := SkillCache(link)).refresh()
    if waiting := {*manifest.digests.values(), *skills.lists} - measurement.lists.keys():
        problem = f"Lists of tools or skills that are found only by words until they are embedded: {len(waiting):,}."
        return [Finding("warn", "search", problem, "Wait. The registry embeds thousands a minute.")]
    return [Finding("ok", "search", f"It goes by words, and by meaning with {model.name}.")]
