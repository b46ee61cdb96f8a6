"""Which database an engine reaches, and what the application has hooked in that may choose a tenant."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from secrets import token_hex
from typing import Any
from weakref import WeakSet

from sqlalchemy import URL, Connection, Engine, NullPool
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.event import registry

from asyncguard._core.context.choices import DATABASE, LATER, SCHEMAS
from asyncguard._core.context.transactions import NO_CHOICE, Choice
from asyncguard._sql.transactions.functions import Functions
from asyncguard._sql.transactions.hooks import MISSING, around, require
from asyncguard._sql.transactions.settings import Settings
from asyncguard._tokens import tick

_DATABASE, _CHOICE = "_asyncguard_database", "_asyncguard_choice"
_CHOOSE_NOBODY = ("asyncguard.", "ddtrace.", "flask_sqlalchemy.", "opentelemetry.", "sentry_sdk.")
_ADDRESS = ("host", "port", "user", "database", "dbname", "options", "server_settings")
_LEFT_OVER = frozenset({(LATER, "a SET that has outlived its checkout")})


class Listeners:
    """To look through the listeners on each hit would double its cost. So a hit looks at this."""

    changed_at = 0  # a tick


class Database:
    """One for an engine and all its proxies."""

    def __init__(self, engine: Engine) -> None:
        while (proxied := getattr(engine, "_proxied", None)) is not None:
            engine = proxied
        self._schemas = _schemas_in(engine.get_execution_options())
        self._has_settings = engine.dialect.name != "sqlite"
        self._own = frozenset({(DATABASE, repr((_address(engine), self._schemas)))})
        self.left_over: WeakSet[Settings] = WeakSet()  # of connections that keep some between transactions
        self.has_left_over = False  # ever, which is quicker to ask
        self.functions = Functions()
        self.before_commit: list[Callable[[Connection], object]] = []  # in time to add a `Participant`

    def choice(self, options: Mapping[str, Any]) -> Choice:
        """Under these execution options."""
        schemas = _schemas_in(options)
        return self._own if schemas == self._schemas else self._own | {(SCHEMAS, schemas)}

    def after_checkout(self, engine: Engine, options: Mapping[str, Any]) -> Choice:
        """A listener for that has the driver's connection, so its statements go unseen."""
        if self._has_settings and (listeners := engine.pool.dispatch.checkout):
            return self.choice(options) | listening("checkout", listeners)
        return self.choice(options)

    def before_checkout(self, engine: Engine, options: Mapping[str, Any]) -> Choice:
        """With what may yet be chosen for a session that has no connection."""
        choice = self.after_checkout(engine, options)
        if not self._has_settings:
            return choice
        return choice | (_LEFT_OVER if self.left_over else listening("begin", engine.dispatch.begin))


def database_of(engine: Engine) -> Database:
    known: Database | None = getattr(engine.dialect, _DATABASE, None)
    return known or vars(engine.dialect).setdefault(_DATABASE, Database(engine))


def choice_of_engine(engine: Engine) -> Choice:
    options, at = engine.get_execution_options(), Listeners.changed_at
    known: tuple[object, int, Database, Choice] | None = getattr(engine, _CHOICE, None)
    if known is None or known[0] is not options or known[1] != at or known[2].has_left_over or MISSING:
        database = database_of(engine)
        known = vars(engine)[_CHOICE] = options, at, database, database.before_checkout(engine, options)
    return known[3]


def listening(event: str, listeners: Iterable[Any]) -> Choice:
    for listener in listeners:
        if is_applications(listener):
            return frozenset({(LATER, f"a listener for {event}")})
    return NO_CHOICE


def is_applications(function: Any) -> bool:
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return not module.startswith(_CHOOSE_NOBODY)


def _schemas_in(options: Mapping[str, Any]) -> str:
    schemas = options.get("schema_translate_map")
    return repr(sorted(map(repr, schemas.items()))) if schemas else ""


def _address(engine: Engine) -> object:
    """The same for any driver and in any process. It holds no password, which may change."""
    url = engine.url
    if url.get_backend_name() == "sqlite":
        is_file = url.database and ":memory:" not in url.database
        return os.path.realpath(str(url.database)) if is_file else token_hex(8)
    try:  # Nothing else tells of `connect_args`, by which engines with one URL may differ.
        given = inspect.getclosurevars(engine.pool._creator).nonlocals["cparams"]
    except (AttributeError, KeyError, TypeError, ValueError):
        if not url.database:  # The application's own `creator` alone knows which it is.
            return token_hex(8)
        given = {}
    named = {"host": url.host, "port": url.port, "user": url.username, "database": url.database, **url.query}
    named |= {name.replace("dbname", "database"): given[name] for name in _ADDRESS if name in given}
    return sorted((name, str(value)) for name, value in named.items() if value and name != "password")


def _note_change(change: Any, *args: Any, **kwargs: Any) -> None:
    change(*args, **kwargs)
    Listeners.changed_at = tick()


if require(registry, "_EventKey"):
    around(registry._EventKey, "listen")(_note_change)
    around(registry._EventKey, "remove")(_note_change)
_SAMPLE = Engine(NullPool(object), DefaultDialect(), URL.create("sample"))  # type: ignore[arg-type]
require(_SAMPLE.pool, "_creator")
require(_SAMPLE.execution_options(), "_proxied")
