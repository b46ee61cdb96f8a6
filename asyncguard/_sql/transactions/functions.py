"""Whether a function that a SELECT has called has written, locked or set. Only PostgreSQL can tell.

It gives a transaction an id at its first write. Asking costs a round trip, so the same question finds out
whether these functions could write at all: only the application's own VOLATILE ones can. What they may set
or lock without writing is told from their source.
"""

import re
import weakref
from time import monotonic
from typing import NamedTuple

from sqlalchemy import Connection, Dialect

from asyncguard._sql.drivers import CAN_TELL, raw_rows
from asyncguard._sql.statements import QUOTED, classify

_TRUST_FOR = 60.0  # a migration may replace a function
_MOST_NAMES = 4096
_QUESTION = (
    "SELECT pg_catalog.txid_current_if_assigned() IS NOT NULL, pg_catalog.string_agg(prosrc, ';')"
    " FROM pg_catalog.pg_proc WHERE proname IN ({}) AND pronamespace <> 'pg_catalog'::regnamespace"
    " AND (provolatile = 'v' OR prosrc ~* 'set_config')"
)
_SETS = re.compile(
    r"\bset_config\b[^;]*|\bset\s+(?:local|session|role|search_path|schema|\w+\.\w+)\b[^;]*", re.IGNORECASE
)
_IS_LOCAL = re.compile(r"set\s+local\b|set_config(?!.*set_config).*,\s*true\s*\)", re.IGNORECASE | re.DOTALL)
_LONGEST_NAME = 63  # PostgreSQL cuts a longer one short

# For each engine's dialect, until when each name is known not to write. None if it cannot tell.
_HARMLESS: "weakref.WeakKeyDictionary[Dialect, dict[str, float] | None]" = weakref.WeakKeyDictionary()


class Effects(NamedTuple):
    has_written: bool = False
    locks: bool = False
    sets: bool = False
    sets_only_locally: bool = False


_NONE = Effects()


def effects_of(connection: Connection, names: frozenset[str]) -> Effects:
    """`names` are words, which need no escaping, or `QUOTED`."""
    dialect = connection.dialect
    if dialect not in _HARMLESS:
        _HARMLESS[dialect] = (
            {} if dialect.name == "postgresql" and raw_rows(connection.connection, CAN_TELL) else None
        )
    if (harmless := _HARMLESS[dialect]) is None:
        return _NONE
    now = monotonic()
    if not (unknown := [name for name in names if harmless.get(name, 0) <= now]):
        return _NONE
    ((has_an_id, source),) = raw_rows(
        connection.connection, _QUESTION.format(", ".join(f"'{name}'" for name in unknown))
    )
    if source is None:
        if len(harmless) > _MOST_NAMES:
            harmless.clear()
        harmless.update((name, now + _TRUST_FOR) for name in unknown if _is_as_listed(name))
    sets = _SETS.findall(source or "")
    return Effects(has_an_id, classify(source or "").locks, bool(sets), all(map(_IS_LOCAL.match, sets)))


def _is_as_listed(name: str) -> bool:
    """Whether the catalogue is sure to spell it as we do."""
    return name.isascii() and QUOTED[0] not in name and len(name) <= _LONGEST_NAME
