"""Follows the transactions of every SQLAlchemy connection. Importing this module installs its hooks.

The engine's `commit` event comes before the COMMIT, and none comes after. So `commit` itself is wrapped.
No other event of an engine is used either, as one listener slows all its statements. A dialect's are cheap.
"""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Dialect, Engine, Pool, RootTransaction, event

from asyncguard._core.context.choices import Choices, note_use
from asyncguard._core.context.nesting import Opened, forget_ended, is_in_a_load, join, note_borrowing
from asyncguard._sql.arguments import BY_NAME
from asyncguard._sql.statements import classify
from asyncguard._sql.transactions.databases import choice_of_engine, database_of
from asyncguard._sql.transactions.hooks import EXECUTE_EVENTS, Method, around, require, wrap
from asyncguard._sql.transactions.work import OPENED, WAITING_LOADS, WORK, Work, work_of
from asyncguard._tokens import tick


def join_connection(connection: Connection) -> Choices:
    if (work := work_of(connection)) is not None:
        join(work)
        choice = work.choice
    else:
        engine = connection.engine
        choice = database_of(engine).before_checkout(engine, connection.get_execution_options())
    if is_in_a_load():  # A hit runs no statement, and the loads around it are built on it.
        opened: Opened | None = getattr(connection, OPENED, None)
        note_use(choice, opened.at if opened else 0, work.chosen_at if work else 0)
    return (choice,)


def join_engine(engine: Engine) -> Choices:
    choice = choice_of_engine(engine)
    if is_in_a_load():
        note_use(choice, tick())
    return (choice,)


def _follow_statements(name: str) -> None:
    """No event comes after a statement. So where that matters, this listener runs the statement itself."""

    def execute(cursor: object, sql: str, *rest: Any) -> bool:
        if (context := rest[-1]) is None:  # a dialect's own statement
            return False
        connection = context.root_connection
        # A listener for "begin" may run statements, while the connection has no transaction to show yet.
        work = getattr(connection, WORK, None) or work_of(connection)
        if work is None or not work.before_statement(connection, statement := classify(sql), context):
            return False
        for listener in getattr(context.dialect.dispatch, name):
            if listener is not execute and listener(cursor, sql, *rest):
                break
        else:
            getattr(context.dialect, name)(cursor, sql, *rest)
        work.after_statement(connection, statement, sql, rest[0] if len(rest) > 1 else (), context)
        return True

    # First of all, as another may run the statement too. `event.listen` ignores `insert` for a dialect.
    if require(event.registry, "_EventKey") and require(event.registry._EventKey, "base_listen"):
        event.registry._EventKey(Dialect, name, execute, Dialect).base_listen(insert=True)  # type: ignore[type-var]
    else:
        event.listen(Engine, name, execute)


def _on_error(context: Any) -> None:
    if (work := getattr(context.connection, WORK, None)) is not None:
        is_of_statement = context.execution_context is not None and not context.is_disconnect
        work.on_error(context.connection, is_of_statement=is_of_statement)


@wrap(Connection, "__init__")
def _connect(init: Method) -> Method:
    def connect(connection: Connection, /, *args: Any, **kwargs: Any) -> None:
        setattr(connection, OPENED, Opened.now())
        init(connection, *args, **kwargs)

    return connect


@wrap(RootTransaction, "__init__")
def _begin(init: Method) -> Method:
    def begin(root: RootTransaction, connection: Connection, /, *args: Any, **kwargs: Any) -> None:
        if is_in_a_load():
            note_borrowing(getattr(connection, OPENED, None))
        work = Work(root, connection)
        init(root, connection, *args, **kwargs)
        join(work)

    return begin


@around(RootTransaction, "commit")
def _commit(commit: Callable[..., None], root: RootTransaction) -> None:
    if not root.is_active or (work := work_of(root.connection)) is None:
        return commit(root)
    for call in database_of(root.connection.engine).before_commit:
        call(root.connection)
    try:
        work.commit(root.connection, lambda: commit(root))
    finally:
        forget_ended()


@wrap(Pool, "connect")
def _check_out(connect: Method) -> Method:
    def check_out(pool: Pool) -> Any:
        if not is_in_a_load():
            return connect(pool)
        waiting = WAITING_LOADS.setdefault(pool, set())
        waiting.add(load := object())
        try:
            return connect(pool)
        finally:
            waiting.discard(load)

    return check_out


for _name in EXECUTE_EVENTS:
    _follow_statements(_name)
event.listen(Engine, "handle_error", _on_error)
BY_NAME["sqlalchemy.Engine"] = join_engine
BY_NAME["sqlalchemy.AsyncEngine"] = lambda it: join_engine(it.sync_engine)
BY_NAME["sqlalchemy.Connection"] = join_connection
BY_NAME["sqlalchemy.AsyncConnection"] = lambda it: (
    join_connection(it.sync_connection) if it.sync_connection else join_engine(it.sync_engine)
)
