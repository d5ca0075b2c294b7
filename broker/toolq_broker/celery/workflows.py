"""Sends a call's continuation in a Celery workflow: its callbacks, the rest of its chain, or its chord's body.

After a crash, a continuation is sent again. The ids are the same each time, so a toolq call is adopted only once.
"""

import uuid
from collections.abc import Iterator
from typing import Any

import msgspec
from celery import Celery, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from kombu.exceptions import OperationalError
from redis.exceptions import RedisError

from toolq_core.errors import ToolqError

REDIS_TROUBLE = (RedisError, OperationalError, OSError)

_PARTS = ("tasks", "header", "body")  # of a group, a chain or a chord
_DERIVED_IDS = uuid.UUID("5f3c1d0e-8a47-4b52-9c1e-70a1c0de7001")


def send(app: Celery, call_id: str, continuation: bytes, outcome: bytes) -> None:
    app.set_current()  # for this thread; Celery sends a chord's body with the current app if that body is a chain
    workflow: dict[str, Any] = msgspec.json.decode(continuation)
    ending: dict[str, Any] = msgspec.json.decode(outcome)
    errbacks = workflow.pop("errbacks", ())
    request: Any = Context(workflow, id=call_id, delivery_info={})
    lineage: dict[str, Any] = {"parent_id": call_id, "root_id": workflow.get("root_id") or call_id}
    backend: Any = app.backend

    def start(signature: dict[str, Any], place: str, argument: object, **options: Any) -> None:
        _derive_ids(signature, f"{call_id} {place}")
        app.signature(signature).apply_async((argument,), **lineage, **options)

    if cause := workflow.get("halted"):
        # Celery would fail a chord's body by counting its parts, but the old fleet may have deleted that count.
        for step in _awaited_ids(workflow):
            backend.store_result(step, ToolqError(f"interrupted: {cause}"), states.FAILURE)
        return
    if ending["status"] == states.SUCCESS:
        for index, callback in enumerate(request.callbacks or ()):
            start(callback, f"callback {index}", ending["result"])
        if request.chain:
            start(request.chain[-1], "chain", ending["result"], chain=request.chain[:-1])
        backend.mark_as_done(call_id, ending["result"], request=request, store_result=False)
        return
    revoked = ending["status"] == states.REVOKED
    error = (TaskRevokedError if revoked else ToolqError)(*ending["result"]["exc_message"])
    backend.mark_as_failure(call_id, error, request=request, state=ending["status"])
    for index, errback in enumerate(errbacks):
        start(errback, f"errback {index}", call_id)


def _awaited_ids(options: dict[str, Any]) -> Iterator[str]:
    """The ids of all the steps in the `chain` and the `chord` that follow a call or a signature."""
    return _ids_in([options.get("chain"), options.get("chord")])


def _ids_in(canvas: dict[str, Any] | list[Any] | None) -> Iterator[str]:
    if isinstance(canvas, list):
        yield from (step for part in canvas for step in _ids_in(part))
    elif canvas:
        options = canvas.get("options") or {}
        if canvas.get("subtask_type"):
            yield from _ids_in([canvas["kwargs"].get(name) for name in _PARTS])
        elif options.get("task_id"):
            yield options["task_id"]
        yield from _awaited_ids(options)


def _derive_ids(canvas: dict[str, Any] | list[Any], place: str) -> None:
    """Gives a signature, and each part of a group, chain or chord, a repeatable id, unless its producer chose one."""
    if isinstance(canvas, list):
        for index, part in enumerate(canvas):
            _derive_ids(part, f"{place}.{index}")
        return
    kind = canvas.get("subtask_type")
    if kind != "chain":  # a chain takes its last step's id
        canvas.setdefault("options", {}).setdefault("task_id", str(uuid.uuid5(_DERIVED_IDS, place)))
    for name in _PARTS if kind else ():
        _derive_ids(canvas["kwargs"].get(name) or [], f"{place} {name}")
