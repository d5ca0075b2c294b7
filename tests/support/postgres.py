"""A real PostgreSQL on loopback, from Debian."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psutil
import psycopg

from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.programs import debian_program
from tests.support.waiting import until

FAST = ("-c", "fsync=off")


class Postgres:
    def __init__(self, *options, user="toolq", password="the p@ssword/of the tests", port=None):
        self.options, self.user, self.password, self.port = options, user, password, port or free_port()
        # It refuses to run as root, and another user can't enter pytest's folders.
        self._as_user = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="toolq-postgres-"))
        (self.folder / "password").write_text(self.password)
        if self._as_user:
            shutil.chown(self.folder, "nobody")
        setup = ["--username", self.user, "--pwfile", "password", "--auth", "password", "--encoding", "UTF8"]
        command = [debian_program("initdb"), *setup, "--no-locale", "--no-sync", "data"]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._as_user)
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        command = [
            debian_program("postgres"),
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            self.port,
            "-k",
            "",
            *self.options,
        ]
        self.process = Process(command, self.folder / "log", cwd=self.folder, **self._as_user)
        until(self._answers)

    def stop(self):
        """At once, as in a crash."""
        self.process.stop(signal.SIGQUIT)

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        family = [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children()]
        try:
            _signal_each(family, signal.SIGSTOP)
            yield
        finally:
            _signal_each(family, signal.SIGCONT)

    def url_of(self, database):
        return f"postgresql://{self.user}:{quote(self.password, safe='')}@127.0.0.1:{self.port}/{database}"

    def new_database(self, name=None):
        """Returns its URL."""
        name = name or f"history_{secrets.token_hex(4)}"
        with psycopg.connect(self.url_of("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url_of(name)

    def _answers(self):
        assert self.process.poll() is None, self.process.log
        with suppress(psycopg.OperationalError), psycopg.connect(self.url_of("postgres")):
            return True
        return False


def _signal_each(processes, kind):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(kind)
