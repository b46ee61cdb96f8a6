"""What an operator does to the database while the application runs.

Most operations also change rows as another program would, at the moment when that is easiest to miss.
"""

import os
import shutil
import signal
from contextlib import suppress
from time import monotonic, sleep
from typing import NamedTuple

import psycopg
from sqlalchemy import NullPool, create_engine

from asyncguard.sqlalchemy import install, uninstall
from tests.support.postgres_server import PostgresReplica, PostgresServer
from tests.support.waiting import PATIENCE

from .forum import Base

# The number of the last operation. A process that reads it through the cache has heard of that.
LOG = ["CREATE TABLE operations (number int)", "INSERT INTO operations VALUES (0)"]
_SCORED = ("users", "posts", "teams", "labels", '"Odd Tokens"')


class Operation(NamedTuple):
    name: str  # of a method of `Operator`
    app: str = "writes"  # meanwhile. Or it "only reads", and may fail to; "is idle"; "is stopped"
    takes_a_second: bool = False  # Nothing tells when each follower has noticed, so that limit counts.


OPERATIONS = [
    Operation("dump"),
    Operation("restore_in_place", "is idle", takes_a_second=True),
    Operation("migrate"),
    Operation("restart", "only reads", takes_a_second=True),
    Operation("crash", "only reads", takes_a_second=True),
    Operation("change_owners"),
    Operation("freeze", "is idle", takes_a_second=True),
    Operation("fail_over", "only reads", takes_a_second=True),
    Operation("add_a_schema"),
    Operation("uninstall", takes_a_second=True),
    Operation("install", takes_a_second=True),
    Operation("restore_anew", "only reads", takes_a_second=True),
    Operation("change_rows", "is stopped"),
]


class OperatedServer(PostgresServer):
    def run_client(self, program, *arguments):
        self._call(program, *arguments)

    def restart_cleanly(self):
        self._program.send_signal(signal.SIGINT)
        _wait_until(lambda: not self._program.running)
        self.restart()

    def crash(self):
        """The death of one backend makes the server recover, and leaves the time of its start as it was."""
        with (
            psycopg.connect(self.url("postgres")) as victim,
            psycopg.connect(self.url("postgres")) as witness,
        ):
            os.kill(victim.info.backend_pid, signal.SIGKILL)
            with suppress(psycopg.OperationalError):
                witness.execute("SELECT pg_sleep(%s)", [PATIENCE])
            victim.close()
        _wait_until(self._is_ready)

    def fail_over(self, before):
        """The standby ends up at this server's address, as behind a proxy."""
        with PostgresReplica(self) as standby:
            before()
            ((position,),) = self.execute("postgres", "SELECT pg_current_wal_lsn()")
            has_caught_up = f"SELECT 1 WHERE pg_last_wal_replay_lsn() >= '{position}'"
            _wait_until(lambda: standby.execute("postgres", has_caught_up))
            self._stop()
            standby.execute("postgres", "SELECT pg_promote()")
            standby._stop()
            shutil.rmtree(self.directory / "data")
            (standby.directory / "data").rename(self.directory / "data")
        self._run()


class Operator:
    def __init__(self, server, database, follower_pid):
        self._server, self._database = server, database
        self._url = server.url(database)
        self._engine = create_engine(server.url(database, "psycopg"), poolclass=NullPool)
        self._number = 0
        self._follower_pid = follower_pid

    def perform(self, name, number):
        self._number = number
        getattr(self, name)()
        self._execute(f"UPDATE operations SET number = {number}")

    def change_rows(self):
        for table in _SCORED:
            self._execute(f"UPDATE {table} SET score = (score + 1) % 6")

    def dump(self):
        self._server.run_client("pg_dump", "-Fc", "-f", "dump", "-d", self._url)
        self.change_rows()

    def restore_in_place(self):
        self._server.run_client("pg_restore", "--clean", "--if-exists", "-d", self._url, "dump")

    def restore_anew(self):
        self._server.execute("postgres", f"DROP DATABASE {self._database} WITH (FORCE)")
        self._server.run_client("pg_restore", "--create", "-d", self._server.url("postgres"), "dump")

    def restart(self):
        self.change_rows()
        self._server.restart_cleanly()
        self.change_rows()

    def crash(self):
        self.change_rows()
        self._server.crash()

    def fail_over(self):
        self._server.fail_over(before=self.change_rows)

    def migrate(self):
        """Neither the new type nor the swap fires a trigger."""
        self._execute("ALTER TABLE labels ALTER score TYPE int USING (score + 1) % 6")
        self._execute(f"CREATE TABLE users_backup_{self._number} AS TABLE users")
        self._execute(
            _copy_of_tokens("public.next")
            + 'DROP TABLE public."Odd Tokens"; ALTER TABLE public.next RENAME TO "Odd Tokens"'
        )
        self.install()

    def add_a_schema(self):
        """The one that is named after the user comes first in the search path. A later restore undoes it."""
        self._execute("CREATE SCHEMA postgres;" + _copy_of_tokens('postgres."Odd Tokens"'))
        self._execute(f"CREATE SCHEMA other_{self._number} CREATE TABLE users (id int PRIMARY KEY)")

    def change_owners(self):
        self._execute(f"CREATE ROLE {(owner := f'{self._database}_owner_{self._number}')}")
        self._execute(f"GRANT pg_read_all_data, pg_write_all_data TO {owner}")  # for cascades
        for table in Base.metadata.tables:
            self._execute(f'ALTER TABLE public."{table}" OWNER TO {owner}')
        self.change_rows()

    def freeze(self):
        os.kill(self._follower_pid, signal.SIGSTOP)
        self.change_rows()

    def thaw(self):
        os.kill(self._follower_pid, signal.SIGCONT)

    def install(self):
        with self._engine.begin() as connection:
            install(connection)

    def uninstall(self):
        with self._engine.begin() as connection:
            uninstall(connection)
        self.change_rows()

    def _execute(self, sql):
        while True:
            with suppress(psycopg.errors.DeadlockDetected):
                return self._server.execute(self._database, sql)


def _copy_of_tokens(name):
    return (
        f'CREATE TABLE {name} (LIKE public."Odd Tokens" INCLUDING ALL);'
        f'INSERT INTO {name} SELECT "Id", (score + 1) % 6 FROM public."Odd Tokens";'
    )


def _wait_until(is_true):
    deadline = monotonic() + PATIENCE
    while not is_true():
        assert monotonic() < deadline
        sleep(0.01)
