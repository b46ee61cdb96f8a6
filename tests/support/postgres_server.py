"""One real PostgreSQL server."""

import glob
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from .ports import HOST, reserved_port
from .programs import Program
from .service import Service

# It refuses to run as root.
AS_USER = {"user": "nobody"} if os.geteuid() == 0 else {}


class PostgresServer(Service):
    """`settings` are such as `"fsync=on"`. By default nothing is written to the disk in earnest."""

    def __init__(self, *settings):
        super().__init__()
        self._settings = ["fsync=off", "shared_buffers=16MB", "dynamic_shared_memory_type=mmap", *settings]
        self._numbers = itertools.count()
        self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
        self.port = self._cleanup.enter_context(reserved_port())

    def start(self):
        if AS_USER:
            shutil.chown(self.directory, **AS_USER)
        folder, options = _find_programs(), {"cwd": self.directory, "stdout": subprocess.DEVNULL, **AS_USER}
        init = [folder / "initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run([*init, "--no-locale"], check=True, **options)
        settings = [f"--{setting}" for setting in self._settings]
        command = [folder / "postgres", "-D", "data", "-h", HOST, "-p", str(self.port), "-k", "", *settings]
        program = Program(command, stderr=subprocess.DEVNULL, **options)
        self._cleanup.callback(program.stop)
        self._cleanup.callback(program.send_signal, signal.SIGQUIT)  # which does not wait for clients
        program.wait_until(self._is_ready)

    def url(self, database, driver=None, user="postgres"):
        return f"postgresql{'+' + driver if driver else ''}://{user}@{HOST}:{self.port}/{database}"

    def execute(self, database, sql):
        """As another program would."""
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        self.execute("postgres", f"CREATE DATABASE {(name := f'app{next(self._numbers)}')}")
        return name

    def _is_ready(self):
        try:
            return bool(self.execute("postgres", "SELECT 1"))
        except psycopg.OperationalError:
            return False


def _find_programs():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if found is None:
        raise RuntimeError("the tests need PostgreSQL's initdb on the PATH: run scripts/test to install it")
    return Path(found).resolve().parent
