"""Decides what a sandbox's file system shows. Everything keeps the path that it has outside."""

import os
import pwd
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from toolq_broker.redis.discovery import DataFolder
from toolq_config.launch import Launch
from toolq_config.sandbox_settings import SandboxSettings
from toolq_worker.sandbox import NoSandbox
from toolq_worker.sandbox.links import Followed, follow
from toolq_worker.sandbox.program_files import ProgramFiles, python_modules_in

_CODE = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_SYSTEM = [
    *(
        Path(prefix, name)
        for prefix in ("/", "/usr", "/usr/local")
        for name in _CODE
        if (prefix, name) != ("/", "share")
    ),
    *(Path("/etc", name) for name in ("alternatives", "fonts", "ld.so.cache", "localtime", "mime.types", "os-release")),
    *(Path("/etc", name) for name in ("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "timezone")),
    *(Path("/etc", name) for name in ("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "crypto-policies")),
]
_NAME_LOOKUP = [Path("/etc", name) for name in ("hosts", "resolv.conf", "nsswitch.conf", "gai.conf", "services")]
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_ITS_OWN = [Path(each) for each in ("/", "/tmp", "/dev", "/dev/shm")]
_MOST_MOUNTS = 2000  # bubblewrap takes 9,000 arguments


class Mount(Enum):
    READ = auto()
    WRITE = auto()
    EMPTY = auto()  # a read-only folder that has only what is mounted in it


@dataclass
class Layout:
    settings: SandboxSettings
    cwd: Path
    python: Path  # runs the launcher
    variables: dict[str, str]
    mounts: dict[Path, Mount] = field(default_factory=dict)
    links: dict[Path, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what may surprise the config's author

    def mount_of(self, path: Path) -> Mount:
        return _mount_of(path, self.mounts)


def _mount_of(path: Path, mounts: Mapping[Path, Mount]) -> Mount:
    """The kind of the innermost mount that has this path."""
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), Mount.EMPTY)


class _Private:
    """What no sandbox shows, by real paths."""

    def __init__(self, files: Collection[Path]) -> None:
        homes = [Path.home()]
        with suppress(KeyError):
            homes.append(Path(pwd.getpwuid(os.getuid()).pw_dir))
        # A service's account may have a home such as / or /usr/sbin.
        self.homes = {follow(home).real for home in homes} - {*_ITS_OWN, *_SYSTEM}
        self.data_folders = {follow(each).real for each in (DataFolder().path, DataFolder.default_path())}
        followed = [follow(file) for file in files]
        self.files = {each.real for each in followed} | {
            each for each in self.data_folders if not os.path.lexists(each)
        }
        self.links = {link for each in followed for link in each.links}

    def describe(self, path: Path) -> str | None:
        if any(path.is_relative_to(folder) for folder in self.data_folders):
            return "is in toolq's data folder"
        if path in self.files:
            return "is a part of the config, or holds its secrets"
        if path in self.homes:
            return "is the home folder"
        if path in _ITS_OWN or path.is_relative_to("/proc"):
            return "is the machine's, and a sandbox has its own"
        return None

    def is_copy(self, path: Path) -> bool:
        """Such as `.env.local`, an editor's `.toolq.yaml.swp` or SQLite's `history.db-wal`."""
        names = (file.name for file in self.files if file.parent == path.parent)
        return (
            path.name.startswith(tuple(lead + name for name in names for lead in ("", ".", "#"))) and not path.is_dir()
        )


def plan(launch: Launch, *, make_folders: bool) -> Layout:
    """Raises `NoSandbox` if a listed path can't be shown. It reads the disk, so a worker runs it on a thread."""
    if sys.platform != "linux":
        raise NoSandbox("it needs Linux")
    try:
        return _plan(launch, make_folders)
    except OSError as error:
        raise NoSandbox(f"can't use {error.filename}: {error.strerror}") from None


def _plan(launch: Launch, make_folders: bool) -> Layout:
    settings, private = launch.settings.sandbox, _Private(launch.private_files)
    assert settings
    python, cwd = Path(sys.executable).resolve(), follow(launch.cwd)
    if python.is_relative_to(sys.prefix) and sys.prefix != sys.base_prefix:  # a copy, in a virtual environment
        python = Path(sys.base_prefix, f"bin/python3.{sys.version_info.minor}").resolve()
    listed = [(follow(launch.path(written)), Mount.READ) for written in settings.read]
    listed += [(follow(launch.path(written)), Mount.WRITE) for written in settings.write]
    granted = {each.real: kind for each, kind in listed}
    mixed = private.homes | {file.parent for file in private.files}
    program = ProgramFiles(launch.environment, launch.cwd, mixed, lambda path: _mount_of(path, granted) is Mount.WRITE)
    program.add_command(Path(launch.program()), launch.settings.args)
    program.add_python(python)
    layout = Layout(settings, cwd.real, python, program.variables, links=dict(cwd.links))

    needed = [follow(path) for path in (*_SYSTEM, *program.trusted_paths(), *_network_files(launch, settings))]
    needed = [each for each in needed if os.path.exists(each.real) and not private.describe(each.real)]  # noqa: PTH110
    _show(layout, listed, needed)
    for (path, _), kind in listed:
        _prepare(layout, private, path, kind, make_folders)
    _protect_workers_code(layout, private)
    _hide(layout, private)
    _simplify(layout)
    _pin_folders(layout)
    if len(layout.mounts) + len(layout.links) > _MOST_MOUNTS:
        raise NoSandbox(f"it needs over {_MOST_MOUNTS:,} mounts; give the config and the script folders of their own")
    return layout


def _prepare(layout: Layout, private: _Private, path: Path, kind: Mount, make_folders: bool) -> None:
    """Checks a listed path, and makes it if it is a missing folder for writing."""
    if fault := private.describe(path):
        raise NoSandbox(f"{path} {fault}, so it can't be listed; list only what the server needs")
    if path.exists():
        return
    if kind is Mount.READ:
        raise NoSandbox(f"{path} is listed under `read`, and doesn't exist")
    if make_folders:
        path.mkdir(parents=True, exist_ok=True)
    else:
        layout.mounts.pop(path, None)


def _network_files(launch: Launch, settings: SandboxSettings) -> Iterator[Path]:
    if settings.network == "all":
        yield from _NAME_LOOKUP
    if settings.network != "none":
        environment = launch.environment
        yield from (launch.cwd / environment[name] for name in _CERTIFICATES if environment.get(name))


def _show(layout: Layout, listed: list[tuple[Followed, Mount]], needed: list[Followed]) -> None:
    """The program stays read-only inside a path that is listed for writing.

    A symlink that the server can replace is never followed, or it could choose what its next start shows.
    """
    granted = {each.real: kind for each, kind in listed}
    layout.mounts = {each.real: Mount.READ for each in needed if not each.links} | granted

    def replaceable(links: Iterable[Path]) -> Path | None:
        return next((link for link in links if layout.mount_of(link) is Mount.WRITE), None)

    for each, _ in listed:
        if link := replaceable(each.links):
            raise NoSandbox(f"{link} is a symlink that the server could replace; list its target instead")
    needed = [each for each in needed if not replaceable(each.links)]
    layout.mounts = {each.real: Mount.READ for each in needed} | granted
    for each in (*needed, *(each for each, _ in listed)):
        layout.links |= each.links


def _protect_workers_code(layout: Layout, private: _Private) -> None:
    """A server that could change a plugin or a library would run in the worker, outside its sandbox."""
    folders = {file.parent for file in private.files if layout.mount_of(file) is Mount.WRITE}
    plugins = [path for folder in folders for path in (*python_modules_in(folder), folder / "__pycache__")]
    for path in (*plugins, *map(Path, (sys.prefix, sys.base_prefix, *sys.path))):
        if layout.mount_of(real := follow(path).real) is Mount.WRITE and real.exists():
            layout.mounts.setdefault(real, Mount.READ)


def _hide(layout: Layout, private: _Private) -> None:
    """Covers the private folders. A folder that has a private file is put together again from its other entries.

    To cover only the file wouldn't last: Linux drops that mount when an editor saves the file by a rename.
    """
    for folder in private.homes | private.data_folders:
        if layout.mount_of(folder) is not Mount.EMPTY and folder.is_dir():
            layout.mounts[folder] = Mount.EMPTY
    holders = {file.parent for file in private.files}
    holders |= {link.parent for link in private.links if layout.mount_of(link) is Mount.WRITE}
    for folder in sorted(holders):
        if (kind := layout.mount_of(folder)) is Mount.EMPTY or not folder.is_dir():
            continue
        layout.mounts[folder] = Mount.EMPTY
        for entry in folder.iterdir():
            if entry.is_symlink():
                layout.links[entry] = entry.readlink()
            elif entry not in private.files and not private.is_copy(entry):
                layout.mounts.setdefault(entry, kind)
        if kind is Mount.WRITE:
            layout.notes.append(
                f"{folder} holds the config or its secrets, so the sandbox can't add, rename or remove anything "
                "directly in it; move those out, or list a folder inside it"
            )


def _simplify(layout: Layout) -> None:
    """Drops the mounts and the symlinks that an outer mount already shows.

    An empty one stays. Under /tmp, the folder would otherwise take new files, and lose them.
    """
    layout.mounts = {
        path: kind
        for path, kind in layout.mounts.items()
        if kind is Mount.EMPTY or layout.mount_of(path.parent) is not kind
    }
    layout.links = {link: target for link, target in layout.links.items() if layout.mount_of(link) is Mount.EMPTY}


def _pin_folders(layout: Layout) -> None:
    """Mounts each writable folder above a protected path, since a mount point can't be renamed.

    Otherwise the server could move the config's folder aside, and put a config of its own in its place.
    """
    for path in [path for path, kind in layout.mounts.items() if kind is not Mount.WRITE]:
        layout.mounts |= {folder: Mount.WRITE for folder in path.parents if layout.mount_of(folder) is Mount.WRITE}
