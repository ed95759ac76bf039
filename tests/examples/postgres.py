"""A private PostgreSQL server, which listens only on a socket in its own folder."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.harness import eventually, lacking


class Postgres(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        try:
            import psycopg
        except ImportError:
            lacking("psycopg: pip install 'psycopg[binary]'")
        if not (found := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
            lacking("PostgreSQL's server in /usr/lib/postgresql: apt-get install postgresql")
        self._psycopg, self._bin, self._process = psycopg, found[-1].parent, None

    def create(self):
        # The server refuses to run as root, and its own user cannot enter pytest's folders.
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
        # The environment is copied now, so that a server restarted by a test is not counted as that test's leak.
        self._options = {"cwd": self._folder, "env": dict(os.environ)}
        if os.geteuid() == 0:
            shutil.chown(self._folder, "postgres")
            self._options |= {"user": "postgres", "group": "postgres", "extra_groups": []}
        words = ("-D", "data", "-U", "postgres", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8")
        subprocess.run([self._bin / "initdb", *words], check=True, **self._options)
        self.callback(self.stop)
        self.start()

    def dsn(self, user="postgres"):
        return f"host={self._folder} port=5432 dbname=postgres user={user}"

    def connect(self):
        return self._psycopg.connect(self.dsn())

    def start(self):
        words = ("-D", "data", "-h", "", "-k", self._folder, "-p", "5432", "-c", "fsync=off")
        self._process = subprocess.Popen([self._bin / "postgres", *words], **self._options)
        eventually(self._answers, what="PostgreSQL to start")

    def stop(self):
        if self._process:
            self._process.send_signal(signal.SIGINT)  # a fast shutdown, which cuts the clients off
            self._process.wait(60)

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL exited"
        with contextlib.suppress(self._psycopg.OperationalError), self.connect():
            return True
        return False
