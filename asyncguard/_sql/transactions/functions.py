"""Whether a function that a statement has called has written, locked or set. Only PostgreSQL can tell.

It gives a transaction an id at its first write. Asking costs a round trip, so the same question finds out
whether these functions could write at all: only the application's own VOLATILE ones can. What they may set
or lock without writing is told from their source, and from that of the functions which they call.
"""

import re
from time import monotonic
from typing import Any, NamedTuple

from asyncguard._bounded import BoundedDict
from asyncguard._sql.drivers import CAN_TELL, raw_rows
from asyncguard._sql.statements import QUOTED, classify
from asyncguard._sql.transactions.settings import ANY_NAME, UNKNOWN, Assignment

_TRUST_FOR = 60.0  # a migration may replace a function
_MOST_NAMES = 4096
_LONGEST_NAME = 63  # PostgreSQL cuts a longer one short
# A function with a body in standard SQL has no `prosrc`.
_SOURCES = """coalesce(nullif(prosrc, ''), pg_catalog.pg_get_functiondef(oid)) AS source, provolatile
    FROM pg_catalog.pg_proc WHERE pronamespace <> 'pg_catalog'::regnamespace"""
_QUESTION = f"""
    WITH RECURSIVE called AS (
        SELECT {_SOURCES} AND proname IN ({{}})
        UNION SELECT callee.* FROM called caller, LATERAL (
            SELECT {_SOURCES} AND proname = ANY(ARRAY(
                SELECT word[1]::name
                FROM regexp_matches(lower(caller.source), '([[:alnum:]_]+)"?[[:space:]]*[(]', 'g') word
            ))
        ) callee
    )
    SELECT pg_catalog.txid_current_if_assigned() IS NOT NULL, pg_catalog.string_agg(source, ';')
    FROM called WHERE provolatile = 'v' OR source ~* 'set_config'"""
_SETS = re.compile(
    r"\bupdate\b[^;]*?\bset\s+(?:local|session|role|schema)\s*="  # which sets only a column
    r"|(\bset_config\b[^;]*|\bset\s+(?:local|session|role|search_path|schema|\w+\.\w+)\b[^;]*)",
    re.IGNORECASE,
)
_IS_LOCAL = re.compile(r"set\s+local\b|set_config(?!.*set_config).*,\s*true\s*\)", re.IGNORECASE | re.DOTALL)


class Effects(NamedTuple):
    has_written: bool = False  # the transaction, by now
    locks: bool = False
    assignments: tuple[Assignment, ...] = ()


class Functions:
    """Those of one database of PostgreSQL."""

    def __init__(self) -> None:
        self._can_tell: bool | None = None
        self._harmless_until = BoundedDict[str, float](_MOST_NAMES)

    def effects(self, raw: Any, names: frozenset[str]) -> Effects:
        """`names` are words, which need no escaping, or `QUOTED`."""
        if self._can_tell is None:
            self._can_tell = bool(raw_rows(raw, CAN_TELL))
        now = monotonic()
        unknown = [name for name in names if self._harmless_until.get(name, 0) <= now]
        if not self._can_tell or not unknown:
            return Effects()
        ((has_an_id, source),) = raw_rows(raw, _QUESTION.format(", ".join(f"'{name}'" for name in unknown)))
        if source is None:
            for name in filter(_is_as_listed, unknown):
                self._harmless_until.put(name, now + _TRUST_FOR)
            return Effects(has_an_id)
        sets = [each for each in _SETS.findall(source) if each]
        assignment = Assignment(ANY_NAME, UNKNOWN, is_local=all(map(_IS_LOCAL.match, sets)))
        return Effects(has_an_id, classify(source).locks, (assignment,) if sets else ())


def _is_as_listed(name: str) -> bool:
    """Whether the catalogue is sure to spell it as we do."""
    return name.isascii() and QUOTED[0] not in name and len(name) <= _LONGEST_NAME
