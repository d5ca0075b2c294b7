"""Finds the files that a program needs to run. It only reads: nothing of the server's runs outside its sandbox.

It takes code, and not whole projects. So of the folder that has `server.py`, the other modules are taken, and the
notes and keys that may lie beside them are not.

The server may have made any file in a path that it can write to. Such a file can lead to an interpreter, as a virtual
environment does, but to nothing else outside those paths. Otherwise a server could choose what its next start shows.
"""

import ast
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from toolq_worker.sandbox.links import follow

_INTERPRETER = re.compile(r"(python|pypy)[\d.]*t?|node(js)?|(ba|da|z)?sh|ruby|perl|php")
_JAVASCRIPT = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts")
_SCRIPTS = (".py", ".pyz", *_JAVASCRIPT, ".sh", ".rb", ".pl", ".php", ".jar")
_LIBRARIES = ("lib", "lib64", "libexec")
_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", ".git", ".env")
_VERSION_MANAGER_PARTS = ("bin", "libexec", "plugins", "pyenv.d", "shims", "version", "versions")
_SETUPTOOLS_MAPPING = re.compile(r"^MAPPING\b[^=]*= (\{.*\})$", re.MULTILINE)
_MOST_TEXT_BYTES = 65_536


class ProgramFiles:
    """Collects `paths`, some of which may not exist, and the `variables` that make up for a different home folder."""

    def __init__(
        self,
        environment: Mapping[str, str],
        cwd: Path,
        mixed_folders: Collection[Path],
        is_writable: Callable[[Path], bool],
    ) -> None:
        """`mixed_folders` are known to hold more than a program, as the home folder and the config's do."""
        self.paths: set[Path] = set()
        self.variables: dict[str, str] = {}
        self._environment = environment
        self._cwd = cwd
        self._mixed_folders = mixed_folders
        self._is_writable = is_writable
        self._executables: set[Path] = set()
        self._prefixes: set[Path] = set()

    def add_command(self, program: Path, arguments: Sequence[str]) -> None:
        self._add_executable(program)
        is_interpreter = bool(_INTERPRETER.fullmatch(program.name))
        if is_interpreter and (module := next((name for flag, name in pairwise(arguments) if flag == "-m"), None)):
            top = module.partition(".")[0]
            if _is_file(self._cwd / f"{top}.py") or os.path.isdir(self._cwd / top):  # noqa: PTH112
                self.paths.add(self._cwd / top)
                self.paths.update(python_modules_in(self._cwd))
        else:
            # Any other file among the arguments is data, which the config has to list.
            first = next((each for each in arguments if not each.startswith("-")), None) if is_interpreter else None
            scripts = (self._cwd / each for each in arguments if each == first or each.endswith(_SCRIPTS))
            if script := next(filter(_is_file, scripts), None):
                self._add_executable(script)
        for folder in filter(None, self._environment.get("PYTHONPATH", "").split(os.pathsep)):
            self._add_import_folder(self._cwd / folder)
        if program.name.startswith("python") and not _is_file(program.parent.parent / "pyvenv.cfg"):
            self._add_prefix(Path.home() / ".local")
        elif program.name in ("npx", "npm"):
            self._add_node_modules(self._cwd)
        elif program.name in ("uvx", "uv"):
            self._add_uv(program)

    def add_python(self, executable: Path) -> None:
        """Only the interpreter and its library, without what it has installed for editing."""
        self.paths.update([executable, *(executable.parent.parent / name for name in ("lib", "lib64"))])

    def trusted_paths(self) -> list[Path]:
        """Leaves out those that a symlink of the server's making could have redirected."""
        return [path for path in self.paths if self._may_lead(path, path)]

    def _may_lead(self, source: Path, target: Path) -> bool:
        """Whether to show `target` because a file at `source`, or a symlink on the way there, names it."""
        real_source, links = follow(source)
        if not any(map(self._is_writable, (real_source, *links))):
            return True
        real = follow(target).real
        is_interpreter = _INTERPRETER.fullmatch(real.name) and _is_file(real) and os.access(real, os.X_OK)
        return bool(is_interpreter) or self._is_writable(real)

    def _add_executable(self, path: Path) -> None:
        if path in self._executables or not self._may_lead(path, path):
            return
        self._executables.add(path)
        self.paths.add(path)
        real, links = follow(path)
        for each in (path, *filter(_is_file, links), real):
            if each.parent.name == "bin":
                self._add_prefix(each.parent.parent)
            elif each.parent.name == "shims" and (each.parent.parent / "versions").is_dir():
                self.paths.update(each.parent.parent / name for name in _VERSION_MANAGER_PARTS)
                self.paths.update(folder / ".python-version" for folder in (self._cwd, *self._cwd.parents))
        interpreter = self._interpreter_of(real)
        if interpreter and self._may_lead(real, interpreter):
            self._add_executable(interpreter)
        language = interpreter.name if interpreter else ""
        if real.suffix in _JAVASCRIPT or language.startswith("node") or "node_modules" in real.parts:
            self._add_node_package(real)
        elif real.suffix == ".py":
            self.paths.update(python_modules_in(real.parent))

    def _interpreter_of(self, script: Path) -> Path | None:
        line = _read(script).partition("\n")[0]
        if not line.startswith("#!") or "\0" in line or not (words := line[2:].split()):
            return None
        if Path(words[0]).name != "env":
            return self._cwd / words[0]
        name = next((word for word in words[1:] if not word.startswith("-") and "=" not in word), "")
        return self._on_path(name)

    def _on_path(self, name: str) -> Path | None:
        found = shutil.which(name, path=self._environment.get("PATH", os.defpath))
        return Path(found).absolute() if found else None

    def _add_prefix(self, prefix: Path) -> None:
        """`prefix` has a `bin`. It may be a virtual environment, conda's, pyenv's, uv's or nvm's, or ~/.local."""
        if prefix in self._prefixes:
            return
        self._prefixes.add(prefix)
        is_venv, is_conda = (prefix / "pyvenv.cfg").is_file(), (prefix / "conda-meta").is_dir()
        if not (is_venv or is_conda) and self._is_mixed(prefix):
            return
        self.paths.update(prefix / name for name in _LIBRARIES)
        if is_venv or is_conda:
            self.paths.update(prefix / name for name in ("bin", "share", "ssl", "pyvenv.cfg"))
        if is_venv:
            self._add_executable(prefix / "bin/python")
            # An environment that was made with copies has no symlink to its base.
            for home in re.findall(r"^home *= *(/.*?) *$", _read(prefix / "pyvenv.cfg"), re.MULTILINE):
                if self._may_lead(prefix / "pyvenv.cfg", base := Path(home) / "python3"):
                    self._add_executable(base)
        for site in prefix.glob("lib/*/*-packages"):
            self._add_editable_installs(site)
            if prefix.name == ".local":  # from `pip install --user`
                self.variables["PYTHONUSERBASE"] = str(prefix)

    def _add_editable_installs(self, site: Path) -> None:
        for listing in site.glob("*.pth"):
            for line in _read(listing).splitlines():
                is_folder = line.strip() and not line.startswith(("#", "import ", "import\t"))
                if is_folder and self._may_lead(listing, folder := site / line.rstrip()):
                    self._add_import_folder(folder)
        for finder in site.glob("__editable__*finder.py"):
            for mapping in _SETUPTOOLS_MAPPING.findall(_read(finder)):
                with suppress(ValueError, SyntaxError):
                    for place in ast.literal_eval(mapping).values():
                        spellings = Path(place), Path(f"{place}.py")
                        self.paths.update(each for each in spellings if self._may_lead(finder, each))

    def _add_import_folder(self, folder: Path) -> None:
        if self._is_mixed(folder) or any(os.path.lexists(folder / mark) for mark in _PROJECT_MARKS):
            self.paths.update(python_modules_in(folder))
        else:
            self.paths.add(folder)

    def _add_node_package(self, script: Path) -> None:
        if installed := [folder for folder in script.parents if folder.name == "node_modules"]:
            self.paths.add(installed[-1])
            return
        self._add_node_modules(script.parent)
        root = next((folder for folder in script.parents if _is_file(folder / "package.json")), None)
        if root:
            self.paths.update(
                root / name for name in ("build", "dist", "lib", "src") if not self._is_mixed(root / name)
            )
        self.paths.update(entry for entry in _entries(script.parent) if entry.suffix in _JAVASCRIPT)

    def _add_node_modules(self, start: Path) -> None:
        """Node looks for both in every folder above a script."""
        for folder in (start, *start.parents):
            self.paths.update([folder / "node_modules", folder / "package.json"])

    def _add_uv(self, program: Path) -> None:
        self.paths.add(follow(program).real.with_name("uv"))
        if python := self._on_path("python3"):
            self._add_executable(python)
        default = Path.home() / ".local/share/uv/python"
        if (pythons := Path(self._environment.get("UV_PYTHON_INSTALL_DIR", default))).is_dir():
            self.paths.add(pythons)
            self.variables["UV_PYTHON_INSTALL_DIR"] = str(pythons)

    def _is_mixed(self, folder: Path) -> bool:
        real = follow(folder).real
        return any(mixed.is_relative_to(real) for mixed in self._mixed_folders)


def python_modules_in(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.suffix in (".py", ".so") or _is_file(entry / "__init__.py")]


def _is_file(path: Path) -> bool:
    """Unlike pathlib's, it takes any argument of a command, however long."""
    return os.path.isfile(path)  # noqa: PTH113


def _entries(folder: Path) -> Iterator[Path]:
    with suppress(OSError):
        yield from folder.iterdir()


def _read(path: Path) -> str:
    with suppress(OSError):
        if _is_file(path):
            with path.open("rb") as file:
                return os.fsdecode(file.read(_MOST_TEXT_BYTES))
    return ""
