"""The processes that tests start.

Importing its libraries is most of the CPU time of a short-lived `toolq`. So under pytest and in the chaos run, a
command is a fork of a process that has imported them. It is otherwise the real thing, with a pid, an environment and
signals of its own.
"""

import multiprocessing
import os
import signal
import subprocess
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import PATIENCE, until
from toolq_worker.process import warden_program

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(sysconfig.get_path("scripts"))
# Python or a library reads these as it starts, which a fork has behind it.
_READ_AT_START = ("CELERY", "FLOWER", "LANG", "LC_", "OTEL", "PYTHON", "TZ")

_forks = None


def start_forking():
    global _forks
    _forks = multiprocessing.get_context("forkserver")
    _forks.set_forkserver_preload([__name__, "tests.support.preloaded"])


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def warden_of(worker):
    """Returns None while a killed one has no successor."""
    for child in psutil.Process(worker.pid).children():
        with suppress(psutil.NoSuchProcess):
            if warden_program.__name__ in child.cmdline():
                return child
    return None


def kill_warden(owner):
    """Returns once another has taken its place."""
    (killed := warden_of(owner)).kill()
    until(lambda: warden_of(owner) not in (None, killed))


def clean_environment(**extra):
    return {name: value for name, value in os.environ.items() if not name.startswith("TOOLQ_")} | extra


def start_toolq(arguments, log, env, prefix=(), network_of=None, **options):
    """`network_of` is the pid of a process whose network namespace it joins."""
    command = [*prefix, SCRIPTS / "toolq", *arguments]
    if prefix or options or not _can_fork(env):
        entering = ["nsenter", "--target", network_of, "--net"] if network_of else []
        return Process([*entering, *command], log, env=env, **options)
    return Fork(command, env, (Path(os.devnull), log, log), network_of)


def toolq_command(*arguments, env=None, input=None, **options):
    command, env = [str(SCRIPTS / "toolq"), *map(str, arguments)], env or clean_environment()
    if options or not _can_fork(env):
        done = subprocess.run(
            command, env=env, input=input, capture_output=True, text=True, timeout=2 * PATIENCE, **options
        )
    else:
        with tempfile.TemporaryDirectory() as folder:
            stdin, *outputs = streams = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
            stdin.write_text(input or "")
            with Fork(command, env, streams) as fork:
                status = fork.wait(2 * PATIENCE)
            done = subprocess.CompletedProcess(command, status, *(output.read_text() for output in outputs))
    assert "Traceback" not in done.stderr, done.stderr
    return done


def _can_fork(env):
    changed = {name for name, _ in env.items() ^ os.environ.items()}
    if env.get("PYTHONPATH") == str(ROOT):  # it only adds the tests' plugins
        changed.discard("PYTHONPATH")
    return _forks and not any(name.startswith(_READ_AT_START) for name in changed)


class _Logged:
    """What a test does with a child whose output goes to the file `log_path`."""

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def stop(self, kind=signal.SIGTERM):
        self.send_signal(kind)
        return self.wait(PATIENCE)

    def lose_machine(self):
        """Kills a worker with its warden and its servers, so that nothing is left to end its lease."""
        warden, family = warden_of(self), psutil.Process(self.pid).children(recursive=True)
        self.send_signal(signal.SIGSTOP)  # or it would report the deaths of its servers
        for process in (warden, *family):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.stop(signal.SIGKILL)


class Process(_Logged, subprocess.Popen):
    """Any program. Leaving its context kills it."""

    def __init__(self, command, log, **options):
        self.log_path = log
        with log.open("ab") as output:
            super().__init__(
                list(map(str, command)), **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options
            )

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


class Fork(_Logged):
    """A forked `toolq` command, which is used like a `Process`."""

    def __init__(self, command, env, streams, network_of=None):
        self.args, self.log_path = list(map(str, command)), streams[-1]
        self.log_path.touch()
        self._process = _forks.Process(target=_become, args=(self.args, dict(env), Path.cwd(), streams, network_of))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self.wait()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, kind):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, kind)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become(*arguments):
    from tests.support.preloaded import become  # the tests' own process needn't import all of toolq

    become(*arguments)
