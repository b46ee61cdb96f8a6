"""The names of tags. The first character tells the kinds apart.

=name     a user's tag
/path     a page's path
*, *scope every entry of the cache, or of one function: the *broad* tags
#key      that key: what is built on its entry carries this
@3*scope  a broad tag as another key has it, where the store splits those by key
$table    a watched table, or some of its rows (see `_sql/tags.py`): the *data* tags
~family   any key or tag of that family, for an entry that is built on too many to list

"""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import TypeAlias
from urllib.parse import unquote

from asyncguard._keys import escape
from asyncguard._keys.ids import plain_forms

Tags: TypeAlias = tuple[str, ...]

EVERYTHING = "*"
KEY = "#"  # what the tag of a key begins with
DATA = "$"  # what each data tag begins with
ANY_DATA = (DATA, DATA + "*")  # the schema, and any write
ANYTHING = "~"  # the family of all families

# Up to the last colon before any digit, and so before an id.
_FAMILY = re.compile(r"\D*:|")
# The same, where a digit belongs to a name: in a first part such as "s3:", or in a version.
_NARROW_FAMILY = re.compile(r"(?:[A-Za-z]+\d{1,3}[a-z]*:)?(?:v\d{1,3}:|[^\d:]*:)*")
# A final "*", a "*" for a whole part, or a field. Braces that begin a name are a cluster's hash tag.
_FIELD = r"\{[^\W\d][\w.]*(?::\w+)?\}|<(?:\w+:)?[^\W\d]\w*>"
looks_like_pattern = re.compile(rf"\*\Z|(?:\A|[:/])\*[:/.]|[:/](?:{_FIELD})(?:[:/]|\Z)").search
_may_be_pattern = re.compile(r"[*<]|%2A|%7B|%3C").search
_MOST_NAMES = 10_000


def scope_tag(scope: str) -> str:
    return "*" + escape(scope)


def user_tag(partition: str, name: str) -> str:
    return f"={partition}{escape(name)}"


def path_tag(partition: str, path: str) -> str:
    return f"/{partition}{escape(path)}"


def plain_tags(tags: Iterable[str]) -> list[str]:
    """What an entry carries besides, so that an invalidation of "user:7" finds one tagged "user:007"."""
    found = []
    for tag in tags:
        if tag[:1] in "=/":
            start = tag.rfind(":") + 1 or 1  # after the partition, as a name's own colons are escaped
            found += [tag[:start] + escape(form) for form in plain_forms(unquote(tag[start:]))[1:]]
    return found


def key_tag(key: str) -> str:
    return KEY + key


def filter_tag(name: str) -> str:
    """It changes when the filter gains a member. So what is built on a rejection carries it."""
    return "~?" + name


def is_broad(tag: str) -> bool:
    """Whether every entry of a function or of the cache carries it."""
    return tag[:1] == "*"


def is_users(tag: str) -> bool:
    return tag[:1] == "="


def is_data(tag: str) -> bool:
    return tag[:1] == DATA


def may_cover_data(tag: str) -> bool:
    return tag == ANYTHING or is_data(tag.removeprefix("~"))


def whole_table(tag: str) -> str:
    """The data tag that every write invalidates which invalidates this one."""
    return tag.partition(":")[0]


def table_of(tag: str) -> str:
    name = tag[1:].partition(":")[0]
    return "the schema" if is_schema(tag) else "any table" if name == "*" else unquote(name)


def is_schema(tag: str) -> bool:
    """Whether a data tag stands for the schema, or for what some name means in it."""
    return tag[1:2] in ("", "?")


def named_tables(tags: Iterable[str]) -> set[str]:
    """Without the schema and "any table"."""
    tables = {whole_table(tag) for tag in tags if is_data(tag)}
    return {table_of(tag) for tag in tables if tag != "$*" and not is_schema(tag)}


def is_family(tag: str) -> bool:
    return tag[:1] == "~"


def unsplit(tag: str) -> str:
    return tag[tag.find("*") :] if tag[:1] == "@" else tag


@lru_cache(maxsize=1024)  # one invalidation asks three times
def families_of(tag: str) -> Tags:
    """Tags that change whenever this one does, and after it, the narrowest first.

    Every process derives the same. Earlier releases know only the last.
    """
    kind = tag[:1]
    if kind == "~":
        return (tag,)
    if kind == "*" or kind == "@":
        return ("~" + unsplit(tag),)
    if kind == DATA:
        return ("~" + whole_table(tag),)
    name = tag[1:] if kind == KEY else tag[1:].replace("%3A", ":")
    function, bracket, _ = name.partition("(")
    if bracket:  # a default key, whose arguments follow
        return (f"~{kind}{function}",)
    return _families_under(kind, name[: name.rfind(":") + 1])


@lru_cache(maxsize=1024)
def _families_under(kind: str, start: str) -> Tags:
    """Of the names that have no colon after this `start`."""
    wide, narrow = _FAMILY.match(start), _NARROW_FAMILY.match(start)
    assert wide and narrow
    if narrow.end() <= wide.end():
        return (f"~{kind}{wide[0]}",)
    return f"~{kind}{narrow[0]}", f"~{kind}{wide[0]}"


class OddNames:
    """The keys and tags with a star or a bracket that this process has loaded under.

    "user:*" and "/posts/{id}" are nearly always mistaken patterns, which would drop nothing. But either may
    be a real key, tag or path. It is real if it is among these, or if the store knows it.
    """

    def __init__(self) -> None:
        self._names: set[str] = set()

    def note(self, names: Collection[str]) -> None:
        text = "".join(names)  # far quicker to rule out than each name
        if ("*" in text or "<" in text or "%" in text) and len(self._names) < _MOST_NAMES:
            self._names.update(filter(_may_be_pattern, names))

    def note_load(self, key: str, own_tags: tuple[str, ...]) -> None:
        if own_tags or "*" in key or "<" in key or "%" in key:
            self.note((key.partition(" ")[0], *own_tags))

    def __contains__(self, name: str) -> bool:
        """An application that has too many to remember evidently means them."""
        return name in self._names or len(self._names) >= _MOST_NAMES


def not_a_pattern(kind: str, text: str) -> ValueError:
    return ValueError(
        f"nothing is stored under the {kind} {text!r}, and an invalidation takes no wildcard or template. "
        "Put the value in its place. To drop many entries, give them tags= and invalidate that tag, or call "
        f"clear() on the function or the cache. If the {kind} is really spelt so, pass literal=True."
    )
