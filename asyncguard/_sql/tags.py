"""The names of data tags.

Tag                  Carried by what has read            Invalidated by
$                    anything                            a change of the schema, or lost writes
$*                   something unknown                   every write
$posts               the table, in any way but by pins   every write of the table
$posts:              rows of it by their pins            a write of too many rows to list
$posts:id=<hash>     the rows with that value            a write of a row that had or has it
"""

from functools import lru_cache
from hashlib import blake2b

from asyncguard._keys import escape

SCHEMA = "$"
ANY_WRITE = "$*"

_escaped = lru_cache(maxsize=4096)(escape)  # Names of tables and columns are few.


def table_tag(table: str) -> str:
    return "$" + _escaped(table)


def bulk_tag(table: str) -> str:
    return table_tag(table) + ":"


def row_tag(table: str, column: str, value: str) -> str:
    """Hashed, or e-mail addresses would end up in the names of keys."""
    digest = blake2b(value.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    return f"{bulk_tag(table)}{_escaped(column)}={digest}"
