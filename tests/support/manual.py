"""The manual's pages, and a reader who types their shell examples.

A block with `title="NAME"` is a file that the reader saves. In a `console` block, the lines under a command must be
among those that it prints, in their order. `…` stands for any text, and ids and times may differ.
"""

import os
import re
import signal
import subprocess
from contextlib import ExitStack, chdir, suppress
from typing import NamedTuple

from tests.support.harness import ROOT
from tests.support.ports import free_port
from tests.support.processes import SCRIPTS, Process, start_toolq
from tests.support.servers.oauth_issuer import sign_in, visit
from tests.support.waiting import PATIENCE, until

TUTORIAL = ROOT / "docs/tutorial.md"
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "client-ts/README.md")),
    *sorted((ROOT / "docs").rglob("*.md")),
]

_BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```\n(\n_Not run by the tests: \w)?', re.M | re.S)
# These keep a terminal to themselves.
_SERVICE = re.compile(r"toolq (up(?!.* -- )|worker|registry|gateway|flower|login|.*--follow)\b|redis-server ")
# These change nothing. A reader who was too quick would type them again.
_LOOK = re.compile(r"toolq (audit|calls|doctor|logins|show|status|tools)\b|grep |curl .*/readyz")
_VARYING = r"…|[0-9a-f]{8}-[0-9a-f-]{27}|\d{4}-\d\d-\d\d[ T][\d:.+]+|\btoolq-\d\S*"


class Command(NamedTuple):
    text: str
    shown: list[str]

    def is_shown_in(self, output):
        lines = iter(" ".join(line.split()) for line in output.splitlines())
        wanted = [" ".join(line.split()) for line in self.shown if line.strip(" …")]
        patterns = [".*".join(map(re.escape, re.split(_VARYING, line))) for line in wanted]
        return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)

    @property
    def shows_an_error(self):
        return any(re.match(r"toolq: \w+: ", line) for line in self.shown)


class Block(NamedTuple):
    language: str
    file: str
    text: str
    is_marked_not_run: bool

    @property
    def commands(self):
        text = self.text.replace("\\\n", " ")
        if self.language == "console":
            parts = [part.splitlines() for part in re.split(r"^\$ ", text, flags=re.M)[1:]]
            return [Command(first, shown) for first, *shown in parts]
        return [Command(line, []) for line in text.splitlines() if line] if self.language in ("sh", "bash") else []


def name_of(page):
    return str(page.relative_to(ROOT).with_suffix("")).removeprefix("docs/")


def blocks_of(page):
    return [Block(*found[:3], bool(found[3])) for found in _BLOCK.findall(page.read_text())]


class Reader(ExitStack):
    """Types in one folder, with one set of variables. `stand_ins` has what to type in place of a page's own text."""

    def __init__(self, folder, env, stand_ins=()):
        super().__init__()
        self.folder, self.logs, self.typed = folder / "home", folder, 0
        self.folder.mkdir()
        self.env = env | {"PATH": f"{SCRIPTS}{os.pathsep}{env['PATH']}", "BROWSER": "true"}
        self.ports = {port: str(free_port()) for port in ("8720", "5555", "6390")}
        self.stand_ins = self.ports | dict(stand_ins)
        self.stack = self.enter_context(ExitStack())

    def save_files(self, blocks):
        for block in blocks:
            if block.file:
                (self.folder / block.file).write_text(self._here(block.text))

    def follow(self, blocks):
        for block in blocks:
            self.save_files([block])
            for text, shown in () if block.is_marked_not_run else block.commands:
                self.type(Command(self._here(text), [self._replaced(line) for line in shown]))

    def type(self, command):
        if _SERVICE.match(command.text):
            self._start_service(command)
        elif _LOOK.match(command.text):
            until(lambda: not self._fault_of(command))
        else:
            assert not (fault := self._fault_of(command)), fault

    def _replaced(self, text):
        names = "|".join(map(re.escape, self.stand_ins))
        return re.sub(rf"\b({names})\b", lambda name: self.stand_ins[name[0]], text)

    def _here(self, text):
        text = self._replaced(text)
        assert set(re.findall(r"://([\w.-]+)", text)) <= {"127.0.0.1"}, f"This needs a stand-in: {text}"
        return text

    def _fault_of(self, command):
        process = self._start(command.text)
        has_failed = process.wait(2 * PATIENCE) != 0
        if has_failed != command.shows_an_error or not command.is_shown_in(process.log):
            return f"`{command.text}` exited with {process.returncode}, and printed:\n{process.log}"
        return None

    def _start_service(self, command):
        process = self._start(command.text)
        if command.text.startswith("toolq login"):
            visit(sign_in(until(lambda: re.search(r"^(http\S+)\n", process.log, re.M))[1], "ann"))
        until(lambda: process.poll() is not None or command.is_shown_in(process.log))
        assert command.is_shown_in(process.log), process.log
        assert not process.poll(), process.log

    def _start(self, text):
        self.typed += 1
        log, variables = self.logs / f"{self.typed}.log", self.logs / "variables"
        if variables.exists():
            self.env = dict(entry.split("=", 1) for entry in variables.read_text().split("\0")[:-1])
        if text.startswith("toolq up"):
            self.stack.close()  # the reader's Ctrl-C
            ports = f"--port {self.ports['8720']} --flower-port {self.ports['5555']}"
            return self._in_shell(self.stack, f"exec toolq up {ports}{text.removeprefix('toolq up')}", log)
        if re.fullmatch(r"toolq [^|<>&;]*", text):  # a fork is far cheaper, so the shell only expands the words
            words = subprocess.check_output(["bash", "-uc", f"printf '%s\\0' {text}"], env=self.env, text=True)
            with chdir(self.folder):
                return self.enter_context(start_toolq(words.split("\0")[1:-1], log, self.env))
        script = f"exec {text}" if _SERVICE.match(text) else f"trap 'env -0 > {variables}' EXIT\n{text}"
        return self._in_shell(self, script, log)

    def _in_shell(self, owner, script, log):
        command = ["bash", "-aeu", "-o", "pipefail", "-c", script]
        process = owner.enter_context(Process(command, log, env=self.env, cwd=self.folder, start_new_session=True))
        owner.callback(process.stop)
        if " & " in script:
            owner.callback(_end_jobs, process)
        return process


def _end_jobs(shell):
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
