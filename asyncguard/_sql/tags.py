"""The names of data tags.

Tag                  Carried by what has read            Invalidated by
$                    anything                            lost writes, or a change that may concern anything
$?                   nothing: it says when to reflect    every change of the schema
$?posts              that name, in whichever schema      a change to a relation of that name
$*                   something unknown                   every write
$posts               the table, in any way but by pins   every write of the table
$posts:              rows of it by their pins            a write of too many rows to list
$posts:id=<hash>     the rows with that value            a write of a row that had or has it

On PostgreSQL the name of a table has that of its schema, as in `$public.posts`.
"""

from functools import lru_cache
from hashlib import blake2b

from asyncguard._keys import escape

SCHEMA = "$"
ANY_WRITE = "$*"
CATALOG = "$?"

_escaped = lru_cache(maxsize=4096)(escape)  # Names of tables and columns are few.


def table_tag(table: str) -> str:
    return "$" + _escaped(table)


def bulk_tag(table: str) -> str:
    return table_tag(table) + ":"


def name_tag(name: str) -> str:
    """A schema's name may hold a dot, and so may a table's. What follows the last is the same either way."""
    return CATALOG + _escaped(name.rpartition(".")[2])


def altered_tags(relation: str) -> list[str]:
    """For one that was made, changed, renamed or dropped."""
    return [CATALOG, ANY_WRITE, name_tag(relation), table_tag(relation), bulk_tag(relation)]


def row_tag(table: str, column: str, value: str) -> str:
    """Hashed, or e-mail addresses would end up in the names of keys."""
    digest = blake2b(value.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    return f"{bulk_tag(table)}{_escaped(column)}={digest}"
