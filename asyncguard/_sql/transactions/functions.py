"""Whether a function that a SELECT has called has written. Only PostgreSQL can tell.

It gives a transaction an id at its first write. Asking costs a round trip, so the same question finds out
whether these functions could write at all: only the application's own VOLATILE ones can.
"""

import weakref
from time import monotonic

from sqlalchemy import Connection, Dialect

from asyncguard._sql.drivers import CAN_TELL, raw_rows
from asyncguard._sql.statements import QUOTED

_TRUST_FOR = 60.0  # a migration may replace a function
_MOST_NAMES = 4096
_QUESTION = (
    "SELECT pg_catalog.txid_current_if_assigned() IS NOT NULL, EXISTS (SELECT FROM pg_catalog.pg_proc"
    " WHERE proname IN ({}) AND provolatile = 'v' AND pronamespace <> 'pg_catalog'::regnamespace)"
)
_LONGEST_NAME = 63  # PostgreSQL cuts a longer one short

# For each engine's dialect, until when each name is known not to write. None if it cannot tell.
_HARMLESS: "weakref.WeakKeyDictionary[Dialect, dict[str, float] | None]" = weakref.WeakKeyDictionary()


def have_written(connection: Connection, names: frozenset[str]) -> bool:
    """`names` are words, which need no escaping, or `QUOTED`."""
    dialect = connection.dialect
    if dialect not in _HARMLESS:
        _HARMLESS[dialect] = (
            {} if dialect.name == "postgresql" and raw_rows(connection.connection, CAN_TELL) else None
        )
    if (harmless := _HARMLESS[dialect]) is None:
        return False
    now = monotonic()
    if not (unknown := [name for name in names if harmless.get(name, 0) <= now]):
        return False
    ((has_an_id, can_write),) = raw_rows(
        connection.connection, _QUESTION.format(", ".join(f"'{name}'" for name in unknown))
    )
    if not can_write:
        if len(harmless) > _MOST_NAMES:
            harmless.clear()
        harmless.update((name, now + _TRUST_FOR) for name in unknown if _is_as_listed(name))
    return bool(has_an_id)


def _is_as_listed(name: str) -> bool:
    """Whether the catalogue is sure to spell it as we do."""
    return name.isascii() and QUOTED[0] not in name and len(name) <= _LONGEST_NAME
