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
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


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
        self._create()
        self._run()

    def restart(self):
        self._stop()
        self._run()

    def dump(self, database):
        self._call("pg_dump", "-Fc", "-f", "dump", self.url(database))

    def restore(self, database):
        """The last dump, over whatever is there."""
        self._call(
            "pg_restore", "--clean", "--if-exists", "--exit-on-error", "-d", self.url(database), "dump"
        )

    def _create(self):
        self._call("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N", "--no-locale")

    def _call(self, name, *arguments):
        command = [_find_programs() / name, *arguments]
        subprocess.run(command, check=True, cwd=self.directory, stdout=subprocess.DEVNULL, **AS_USER)

    def _run(self):
        command = [_find_programs() / "postgres", "-D", "data", "-h", HOST, "-p", str(self.port), "-k", ""]
        settings = [f"--{setting}" for setting in self._settings]
        self._program = Program([*command, *settings], cwd=self.directory, **_QUIET, **AS_USER)
        self._cleanup.callback(self._stop)
        self._program.wait_until(self._is_ready)

    def _stop(self):
        if self._program.running:
            self._program.send_signal(signal.SIGQUIT)  # which does not wait for clients
        self._program.stop()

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


class PostgresReplica(PostgresServer):
    """Streams from `primary`, from a copy of it as it is now."""

    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def _create(self):
        source = self._primary.url("postgres")
        self._call("pg_basebackup", "-d", source, "-D", "data", "-R", "-N", "--checkpoint=fast")


class PgBouncer(Service):
    """In transaction mode. Each transaction gets another connection to the server than the last."""

    def __init__(self, server):
        super().__init__()
        self._server = server
        self.port = self._cleanup.enter_context(reserved_port())

    def start(self):
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pgbouncer-")))
        if AS_USER:
            shutil.chown(folder, **AS_USER)
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self._server.port} user=postgres\n[pgbouncer]\n"
            f"listen_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\nserver_round_robin = 1\n"
        )
        command = [shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", "pgbouncer.ini"]
        program = Program(command, cwd=folder, **_QUIET, **AS_USER)
        self._cleanup.callback(program.kill)
        program.wait_until(self._is_ready)

    url = PostgresServer.url
    execute = PostgresServer.execute
    _is_ready = PostgresServer._is_ready


def _find_programs():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if found is None:
        raise RuntimeError("the tests need PostgreSQL's initdb on the PATH: run scripts/test to install it")
    return Path(found).resolve().parent
