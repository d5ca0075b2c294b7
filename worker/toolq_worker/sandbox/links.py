"""Follows a path one part at a time, because a sandbox needs each symlink on the way as well as the end."""

from pathlib import Path
from typing import NamedTuple

from toolq_worker.sandbox import NoSandbox

_MOST_LINKS = 40  # as in Linux


class Followed(NamedTuple):
    real: Path
    links: dict[Path, Path]  # where each really lies, and its target as written


def follow(path: Path) -> Followed:
    real, links, ahead, count = Path("/"), {}, list(path.absolute().parts), 0
    while ahead:
        part = ahead.pop(0)
        step = real.parent if part == ".." else Path("/") if part.startswith("/") else real / part
        try:
            links[step] = step.readlink()
        except OSError:
            real = step
            continue
        if (count := count + 1) > _MOST_LINKS:
            raise NoSandbox(f"the symlinks of {path} form a loop")
        ahead[:0] = links[step].parts
    return Followed(real, links)
