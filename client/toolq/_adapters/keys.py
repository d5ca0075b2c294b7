"""The idempotency key of a call that a model asks for.

The model's own call id won't do: a model that is asked again gives a new one, and some models reuse theirs. So each
adapter finds the last point that its framework has saved. A resumed run starts from there, and no later turn does.
"""

import hashlib
import itertools
import json
import secrets
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self

from toolq_core.errors import BrokerUnavailable, ToolqError


class ResumeWarning(UserWarning):
    """An agent calls a tool that isn't repeatable, and its framework has saved too little to resume that call.

    If the agent is killed in mid-call and started again, the tool may run twice. The message says what to set.
    """


def warn_unsaved(cause: str, advice: str) -> None:
    message = f"{cause}, so a tool may run twice if the agent is killed in mid-call and started again. {advice}"
    warnings.warn(message, ResumeWarning, stacklevel=2)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def as_meant(value: object, schema: object) -> object:
    """Gives one form to what the worker takes for one value. A model that is asked again may write 1 as 1.0 or "1"."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, str) and schema.get("type") in ("integer", "number", "boolean", "array", "object"):
        with suppress(ValueError):
            value = json.loads(value or "{}")
    if isinstance(value, dict):
        properties = known if isinstance(known := schema.get("properties"), dict) else {}
        return {name: as_meant(each, properties.get(name)) for name, each in value.items()}
    if isinstance(value, list):
        return [as_meant(each, schema.get("items")) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Run:
    """What is remembered for as long as one of a framework's objects lives. A resumed run has a new object."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(16)
        self.sessions: set[str] = set()  # those that end with it, since it has no conversation
        self._keys: set[str] = set()
        self._attempt = 1

    def attempt(self, number: int) -> Self:
        """A framework that retries a step makes its calls again, so each attempt numbers them from the start."""
        with _lock:
            if number != self._attempt:
                self._attempt, self._keys = number, set()
        return self

    @contextmanager
    def next_key(self, identity: object, first: int = 0) -> Iterator[str]:
        """Numbers equal calls. Nothing tells them apart, so it doesn't matter if a resumed run has another order."""
        start = digest(identity)
        with _lock:
            key = next(key for rank in itertools.count(first) if (key := f"{start}-{rank}") not in self._keys)
            self._keys.add(key)
        try:
            yield key
        except BaseException as error:
            if not isinstance(error, ToolqError) or isinstance(error, BrokerUnavailable) or not error.may_have_run:
                self._keys.discard(key)  # it didn't run, or nobody got its outcome: the next equal call is a retry
            raise


_lock = threading.Lock()
_runs: dict[int, Run] = {}  # by `id`, because most of the frameworks' objects can't be hashed


def run_of(owner: object) -> Run:
    with _lock:
        if id(owner) not in _runs:
            _runs[id(owner)] = Run()
            weakref.finalize(owner, _runs.pop, id(owner))
        return _runs[id(owner)]


class Place(NamedTuple):
    """Where a call stands in its conversation.

    Attributes:
        identity: JSON values that name the saved point, and what the model asked for there.
        run: Numbers the calls that have the same identity.
        answered: How many such calls have their results saved since that point. The numbers start after theirs.
    """

    identity: object
    run: Run
    answered: int = 0
