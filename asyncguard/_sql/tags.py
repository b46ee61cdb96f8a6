"""The names of data tags.

Tag                  Carried by what has read            Invalidated by
$                    anything                            lost writes, or a change that may concern anything
$?                   nothing: it says when to reflect    every change of the schema
$?posts              that name, in whichever schema      a change to a relation of that name
$*                   something unknown                   every write
$posts               the table, in a way not proved      every write of the table
$posts:              it by any tag below                 a write of too many rows to list
$posts:id=<hash>     the rows with that value            a write of a row that had or has it
$posts:+             which rows it has                   an insert, a delete, or an update of unknown columns
$posts:/title        that column, of any row             an update that changes it

The last two also follow the tag of a value, and then concern only the rows that had or have that, as in
`$posts:user_id=<hash>+`. A write makes those for each reported column but the first, which is mostly the
primary key. Whatever invalidates a tag that begins with `$posts:` also invalidates `$posts`.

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


def members_tag(rows: str) -> str:
    """`rows` is a table's bulk tag, for all of them, or a row tag."""
    return rows + "+"


def column_tag(rows: str, column: str) -> str:
    return f"{rows}/{_escaped(column)}"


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
