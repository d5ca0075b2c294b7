"""Finding the Redis that a program should use: the one it names, or that of the local stack."""

import fcntl
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs

from toolq_broker.redis.address import Address
from toolq_core.errors import BrokerUnavailable, UsageError

FOLDER_FORMAT = 1


class StackNote(msgspec.Struct, rename="camel"):
    """What `toolq up` leaves in its data folder for other commands, and for its own next start."""

    format: int = FOLDER_FORMAT
    redis_url: str = ""
    namespace: str = ""
    embedded_port: int | None = None
    embedded_password: str | None = None
    was_given_key: bool = False  # so the folder's key, from an earlier start, is not the stack's


class DataFolder:
    def __init__(self, path: str | Path | None = None) -> None:
        given = path or os.environ.get("TOOLQ_DATA_DIR") or self.default_path()
        self.path = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 - pathlib's raises for an unknown user
        self.history = self.path / "history.db"
        self._note = self.path / "stack.json"
        self._lock = self.path / "stack.lock"
        self._secret_key = self.path / "secret.key"

    @staticmethod
    def default_path() -> Path:
        return platformdirs.user_data_path("toolq")

    def read(self) -> StackNote:
        if not self._note.exists():
            return StackNote()
        try:
            note = msgspec.json.decode(self._note.read_bytes(), type=StackNote)
        except msgspec.DecodeError as error:
            raise UsageError(f"{self._note} is damaged ({error}). Delete it; no call is stored there.") from None
        if note.format > FOLDER_FORMAT:
            raise UsageError(
                f"{self.path} has format {note.format}, and this toolq reads format {FOLDER_FORMAT}. Upgrade toolq."
            )
        return note

    def write(self, note: StackNote) -> None:
        _write_privately(self._note, msgspec.json.encode(note))

    def make_secret_key(self) -> str:
        """Returns the key for the stack's credentials. The first use makes it."""
        if not self._secret_key.exists():
            _write_privately(self._secret_key, secrets.token_hex(32).encode())
        return self._secret_key.read_text()

    def has_redis_at(self, url: str) -> bool:
        with suppress(OSError, UsageError):
            return self.read().redis_url == url
        return False

    def secret_key_for(self, url: str | None) -> str | None:
        """The stack's key, unless `url` names another Redis than the stack's, or the stack was given its key."""
        with suppress(OSError, UsageError):
            note = self.read()
            if url in (None, note.redis_url) and not note.was_given_key:
                return self._secret_key.read_text()
        return None

    def occupy(self) -> None:
        """Marks the folder as this process's until it exits, however it exits."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self._lock, os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise UsageError(f"Can't use {self.path}: {error.strerror}. Give another --data-dir.") from None
        for _ in range(25):  # `running` holds the lock for an instant
            with suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)
        raise UsageError(f"Another `toolq up` is running in {self.path}. Stop it, or give this one its own --data-dir.")

    def running(self) -> StackNote:
        try:
            with self._lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            if (note := self.read()).redis_url:
                return note
        except FileNotFoundError:
            pass
        raise BrokerUnavailable(
            f"No local stack is running in {self.path}. Start one with `toolq up CONFIG`, "
            "or name a Redis with --redis or TOOLQ_REDIS_URL."
        )


def _write_privately(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".new")
    draft.touch(0o600)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def locate(url: str | None = None, namespace: str | None = None, data_dir: str | Path | None = None) -> Address:
    if namespace is None:
        namespace = os.environ.get("TOOLQ_NAMESPACE")
    if url := url or os.environ.get("TOOLQ_REDIS_URL"):
        address = Address.parse(url, namespace or "")
    else:
        stack = DataFolder(data_dir).running()
        address = Address.parse(stack.redis_url, stack.namespace if namespace is None else namespace)
    return address.with_celery_at(os.environ.get("TOOLQ_CELERY_URL"))
