"""Follows one provider's list of skills, and stages each new version of a skill in Redis."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import anyio
from msgspec.structs import replace

from toolq_broker.catalog import skills as stored
from toolq_broker.redis.link import Link
from toolq_core.errors import describe
from toolq_core.limits import Limits
from toolq_core.names import first_few
from toolq_core.skill_catalog import SkillInfo, SkillProvider, SkillRef
from toolq_core.skills import Skill, shared_names
from toolq_core.text import one_line
from toolq_core.wakeup import Wakeup

log = logging.getLogger("toolq.skills")

_AT_ONCE = 16
_RETRY_SECONDS = 2.0
_SLOWEST_STEP = 120.0
_MOST_PROBLEMS = 50


@dataclass(eq=False)
class Source:
    name: str
    provider: SkillProvider
    scope: str | None
    link: Link
    limits: Callable[[], Limits]
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.infos: list[SkillInfo] | None = None  # None until it has listed once
        self.problems: dict[str, str] = {}
        self.running = anyio.CancelScope()
        self._changed = Wakeup()
        self._staged: dict[SkillRef, SkillInfo] = {}
        self._by_listed_name: dict[str, SkillInfo] = {}

    def start_over(self) -> None:
        """Stages every skill again. The publisher calls this when Redis may have lost what was staged."""
        self.infos, self._staged, self._by_listed_name = None, {}, {}
        self._changed.set()

    async def run(self) -> None:
        with self.running:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch)
                while True:
                    problems = await self._sync()
                    for subject in problems.keys() - self.problems.keys():
                        log.warning("Skills from %s: %s", subject, problems[subject])
                    self.problems = dict(sorted(problems.items())[:_MOST_PROBLEMS])
                    self.on_change()
                    await self._changed.wait(_RETRY_SECONDS if problems else None)

    async def _watch(self) -> None:
        while watch := getattr(self.provider, "watch", None):
            try:
                await watch(self._changed.set)
                return
            except Exception as error:
                log.warning("Skills from %s can't be watched: %s", self.name, describe(error))
                await anyio.sleep(_RETRY_SECONDS)

    async def _sync(self) -> dict[str, str]:
        try:
            with anyio.fail_after(_SLOWEST_STEP):
                refs = list(dict.fromkeys(await self.provider.list()))
        except Exception as error:
            return {self.name: one_line(f"its last good list is kept: {describe(error)}", 300)}
        problems: dict[str, str] = {}
        staged = self._staged = {ref: self._staged[ref] for ref in refs if ref in self._staged}
        fresh = iter([ref for ref in refs if ref not in staged])

        async def stage_some() -> None:
            for ref in fresh:
                try:
                    with anyio.fail_after(_SLOWEST_STEP):
                        staged[ref] = await self._stage(ref)
                except Exception as error:
                    problems[f"{self.name}: {one_line(str(ref.name), 100)}"] = one_line(describe(error), 300)

        async with anyio.create_task_group() as tasks:
            for _ in range(_AT_ONCE):
                tasks.start_soon(stage_some)
        if staged is self._staged:  # or `start_over` was called meanwhile
            # A skill that has broken keeps its last good version.
            versions = ((ref.name, staged.get(ref) or self._by_listed_name.get(ref.name)) for ref in refs)
            listed = [(name, info) for name, info in versions if info]
            self.infos, self._by_listed_name = _warn_of_shared_names(listed), dict(listed)
        return problems

    async def _stage(self, ref: SkillRef) -> SkillInfo:
        skill: Skill | SkillInfo = await self.provider.get(ref.locator)
        if isinstance(skill, SkillInfo):
            return skill
        info = await stored.stage_skill(self.link, skill, self.limits(), self.name, ref.rank, self.scope)
        by_model, by_user = info.model_invocable and ref.model_invocable, info.user_invocable and ref.user_invocable
        return replace(info, model_invocable=by_model, user_invocable=by_user)


def _warn_of_shared_names(listed: list[tuple[str, SkillInfo]]) -> list[SkillInfo]:
    """Within one source and layer, no rank says which of them an agent should get."""
    shared = shared_names((f"{info.scope} {info.rank} {info.name}", place) for place, info in listed)

    def warned(info: SkillInfo) -> SkillInfo:
        if not (places := shared.get(f"{info.scope} {info.rank} {info.name}")):
            return info
        warning = f"{len(places)} skills in {info.source} have this name, and only one is used: "
        return replace(info, warnings=(*info.warnings, one_line(warning + first_few(places, 5))))

    return [warned(info) for _, info in listed]
