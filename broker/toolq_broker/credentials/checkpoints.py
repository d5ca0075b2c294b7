"""The encryption of a call's checkpoint. A worker executes what it finds there, so nobody else may write one."""

from collections.abc import AsyncIterator

from toolq_broker.calls.record import Record, read_payload
from toolq_broker.calls.records import read_records
from toolq_broker.credentials.keyring import Keyring
from toolq_broker.partitions import placement
from toolq_broker.redis import large_values
from toolq_broker.redis.link import Link
from toolq_core.names import caller_scope


def seal(keyring: Keyring, call_id: str, record: Record, plain: bytes) -> bytes:
    return keyring.encrypt(plain, _purpose(call_id, record)).encode()


def unseal(keyring: Keyring, call_id: str, record: Record, sealed: bytes) -> bytes:
    """Raises `Undecryptable` if it was altered, or was made for another call, agent or user."""
    return keyring.decrypt(sealed, _purpose(call_id, record))


async def stored(link: Link) -> AsyncIterator[tuple[str, Record, bytes]]:
    """Yields each open call that has a checkpoint, with that."""
    for each in await placement.in_use(link):
        async for pairs in each.pages("ZSCAN", each.keys.open):
            records = await read_records(each, (member.decode(errors="replace") for member, _ in pairs))
            for call_id, record in records.items():
                placement.note_call(each, call_id)
                if sealed := await read_payload(each, call_id, record, "checkpoint"):
                    yield call_id, record, sealed


async def replace(link: Link, call_id: str, record: Record, sealed: bytes) -> bool:
    """Returns False if the call has saved another since `record` was read, or has ended."""
    link, script = await placement.of_call(link, call_id), "credentials/replace_checkpoint"
    return bool(
        await large_values.run(link, script, {"checkpoint": (sealed,)}, id=call_id, checkpoints=record.checkpoints)
    )


def _purpose(call_id: str, record: Record) -> str:
    return f"checkpoint\0{call_id}\0{caller_scope(record.agent, record.user)}"
