"""Copies the manual to build/pages, from which Zensical makes the site.

The pages are written to be read in the repository, so one may link to any file or folder there. Each of those gets a
page under source/, and the README becomes the home page. A link to nothing is left as it is, for Zensical to report.
"""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import griffe

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
README = ROOT / "README.md"
STAGE = ROOT / "build/pages"

_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")
_EXAMPLE = re.compile(r"^Example:\n((?:    .*\n|\n(?=    ))+)", re.MULTILINE)


def stage() -> None:
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(DOCS, STAGE, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    paths = [README, *DOCS.rglob("*.md")]
    for path in paths:  # the list grows as links lead to more
        text, targets = _with_site_links(path)
        paths += [target for target in targets - set(paths) if not target.is_relative_to(DOCS)]
        page = STAGE / _address(path)
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(text, "utf-8")


def _address(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    # The site leaves out any name that starts with a dot.
    name = f"source/{path.relative_to(ROOT).as_posix()}".replace("/.", "/_").removesuffix(".md")
    return "index.md" if path == README else f"{name}.md"


def _with_site_links(path: Path) -> tuple[str, set[Path]]:
    """Returns the Markdown of a path's page, and the paths that it links to."""
    heading = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not each.name.startswith((".", "__", "node_modules")))
        return heading + "".join(f"- `{name}`\n" for name in names), set()
    if path.suffix != ".md":
        return f"{heading}``````{path.suffix[1:]}\n{path.read_text('utf-8')}``````\n", set()
    targets = set()

    def relink(link: re.Match[str]) -> str:
        if not (target := (path.parent / link[0]).resolve()).exists():
            return link[0]
        targets.add(target)
        return os.path.relpath(_address(target), Path(_address(path)).parent)

    return _LINK.sub(relink, path.read_text("utf-8")), targets


class FencedExamples(griffe.Extension):
    """Shows a docstring's `Example:` as code, and not as a paragraph. mkdocs.yml names this class."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(r"Example:\n    ```python\n\1    ```\n", obj.docstring.value + "\n")


if __name__ == "__main__":
    stage()
