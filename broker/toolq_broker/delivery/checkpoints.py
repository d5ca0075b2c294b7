"""Saving how far a running call has got, and giving the call back while it waits for its steps."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from toolq_broker.calls.record import read_payload
from toolq_broker.credentials.checkpoints import seal, unseal
from toolq_broker.credentials.keyring import Keyring, Undecryptable
from toolq_broker.delivery.deliveries import Delivery
from toolq_broker.redis import large_values
from toolq_core.calls import State
from toolq_core.errors import Overloaded

# A step that Redis has lost or damaged wakes nobody, so a waiting call looks for itself this often.
_LONGEST_WAIT_SECONDS = 300


class Checkpoint(NamedTuple):
    content: bytes
    steps: int  # how many the call has begun
    kept_steps: Iterable[int]  # those that must be let go of if the call ends


class Checkpoints(NamedTuple):
    """Saving raises `Overloaded` if the budget has no room."""

    delivery: Delivery
    keyring: Keyring

    async def load(self) -> bytes | None:
        """Returns None if the call was never saved. Raises `Undecryptable` unless a worker saved it, for this call."""
        if not self.delivery.record.checkpoints:
            return None
        with suppress(Undecryptable):  # `toolq secret rotate` may have replaced it between two of its pieces
            return await self._read()
        return await self._read()

    async def save(self, checkpoint: Checkpoint) -> int | None:
        """Returns the time on Redis's clock, or None if the call is no longer this worker's."""
        reply = await self._write(checkpoint, None)
        return reply if isinstance(reply, int) else None

    async def suspend(self, checkpoint: Checkpoint, seconds: float) -> State | None:
        """Saves the call, and gives it back until a step ends or the time has passed. Returns the call's state.

        If that is final, or is None because the call is no longer this worker's, then nothing was saved.
        """
        reply = await self._write(checkpoint, math.ceil(max(0, min(seconds, _LONGEST_WAIT_SECONDS)) * 1000))
        return State(reply.decode()) if isinstance(reply, bytes) else None

    async def _read(self) -> bytes:
        delivery = self.delivery
        if not (sealed := await read_payload(delivery.link, delivery.id, delivery.record, "checkpoint")):
            raise Undecryptable("it is missing")
        return unseal(self.keyring, delivery.id, delivery.record, sealed)

    async def _write(self, checkpoint: Checkpoint, wait_ms: int | None) -> object:
        delivery, record = self.delivery, self.delivery.record
        record.kept_steps = " ".join(map(str, checkpoint.kept_steps))
        reply = await large_values.run(
            delivery.link,
            "delivery/checkpoint",
            {"checkpoint": (seal(self.keyring, delivery.id, record, checkpoint.content),)},
            id=delivery.id,
            lease=record.lease,
            delivery=record.deliveries,
            steps=checkpoint.steps,
            kept_steps=record.kept_steps or None,
            wait_ms=wait_ms,
        )
        if reply == b"overloaded":
            raise Overloaded("Its state has no room in retention.maxBytes. Hold less, try later, or raise that.")
        return reply
