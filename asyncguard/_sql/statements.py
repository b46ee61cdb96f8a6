"""What the text of a statement says about its transaction. Where in doubt, it writes."""

import re
from functools import lru_cache
from typing import NamedTuple

QUOTED = '""'  # stands for any quoted name

_NOT_CODE = re.compile(
    r"""--[^\n]*+|/\*.*?\*/|\bE'(?:[^'\\]|\\.|'')*+'|'[^']*+'|"[^"]*+"|`[^`]*+`|%\(\w++\)s|(?<!:):\w++""",
    re.DOTALL | re.IGNORECASE,
)
_HARMLESS = re.compile(
    r"[\s(]*+(?:$|(?:select|with|values|table|show|explain|describe|pragma|set|reset|begin|start|savepoint"
    r"|release|rollback|commit|end|lock|listen|unlisten|declare|fetch|close|discard|use)\b)"
)
_ALTERS = re.compile(r"\s*+(?:alter|attach|detach|drop|refresh|create(?!\s++temp))\b")
_ROLLS_BACK = re.compile(r"\s*+(?:rollback|abort)\b")
_ROW_LOCK = re.compile(r"\bfor\s++(?:no\s++key\s++)?update\b")
_WRITE = re.compile(r"\b(?:insert|update|delete|merge|into)\b")
_LOCK = re.compile(
    r"^\s*+lock\b|\bfor\s++(?:no\s++key\s++|key\s++)?(?:update|share)\b|\block\s++in\s++share\b"
    r"|\b(?:pg_(?:try_)?advisory_(?:xact_)?lock\w*+|get_lock)\s*+\(|\b(?:updlock|holdlock|xlock|tablockx)\b"
)
_SETS = re.compile(r"^\s*+(?:set|reset|discard|use)\b|\bset_config\b")
_SAVEPOINT = re.compile(r"\s*+savepoint\b")
_ISOLATION = re.compile(r"\s*+(?:set|begin|start)\b.*(?:isolation|snapshot)", re.DOTALL)
_FOR_ONE_TRANSACTION = re.compile(r"\s*+(?:begin|start|set\s++(?:local|transaction))\b")
_CALL = re.compile(r'([\w"]++)\s*+\(')
# Words that come before a bracket, and common functions. No list is needed of all that only read.
_READ_ONLY = frozenset(
    """
    abs all and any array array_agg as avg between by case cast ceil coalesce concat count date date_trunc
    decimal dense_rank distinct else except exists extract filter floor from greatest having ilike in
    intersect join json_agg json_build_object jsonb_agg jsonb_build_object lateral least length like limit
    lower max min not now nullif numeric offset on or over rank replace round row row_number select
    set_config string_agg substr substring sum then to_char to_tsquery to_tsvector trim union unnest upper
    using values varchar when where
    """.split()  # noqa: SIM905
)


class Statement(NamedTuple):
    writes: bool = False
    alters: bool = False  # the schema, or rows without firing a trigger
    functions: frozenset[str] = frozenset()  # that it calls, and that may write
    sets_isolation: bool = False
    sets_default_isolation: bool = False  # for the connection's later transactions too
    rolls_back: bool = False  # perhaps only to a savepoint
    locks: bool = False
    sets: bool = False  # some setting
    saves: bool = False  # it makes a savepoint


PLAIN_READ, PLAIN_WRITE = Statement(), Statement(writes=True)


def code_of(sql: str) -> str:
    """In lower case, and without comments, texts, quoted names and the names of parameters."""
    return _NOT_CODE.sub(lambda found: QUOTED if found[0][0] == '"' else " ", sql).lower()


def _classify(sql: str) -> Statement:
    if sql[:7].upper() in ("INSERT ", "UPDATE ", "DELETE ") and ";" not in sql:
        return PLAIN_WRITE
    parts = code_of(sql).split(";")
    isolating = [part for part in parts if _ISOLATION.match(part)]
    statement = Statement(
        any(not _HARMLESS.match(part) or _WRITE.search(_ROW_LOCK.sub(" ", part)) for part in parts),
        any(map(_ALTERS.match, parts)),
        frozenset(name for part in parts for name in _CALL.findall(part)) - _READ_ONLY,
        bool(isolating),
        not all(map(_FOR_ONE_TRANSACTION.match, isolating)),
        any(map(_ROLLS_BACK.match, parts)),
        any(map(_LOCK.search, parts)),
        any(map(_SETS.search, parts)),
        any(map(_SAVEPOINT.match, parts)),
    )
    return PLAIN_READ if statement == PLAIN_READ else statement


_remembered = lru_cache(maxsize=512)(_classify)


def classify(sql: str) -> Statement:
    """A bulk insert has megabytes of text, which is not worth keeping."""
    return _remembered(sql) if len(sql) < 10_000 else _classify(sql)
