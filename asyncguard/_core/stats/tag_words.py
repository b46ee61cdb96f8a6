"""An entry's tags in words, for a person. `tags.py` says what each kind is."""

from collections.abc import Iterable
from urllib.parse import unquote

from asyncguard._core.tags import ANYTHING, EVERYTHING, is_data, is_schema, is_users, table_of, unsplit
from asyncguard._secrets import masked

_FAMILIES = {
    "~#": "any key like {}...",
    "~=": "any tag like {}...",
    "~/": "any path",
    "~?": "the filter {}",
    ANYTHING: "any key or tag",
}


def user_tags(tags: Iterable[str]) -> tuple[str, ...]:
    """As they were written, each after its partition."""
    return tuple(masked(unquote(tag[1:])) for tag in tags if is_users(tag))


def paths(tags: Iterable[str]) -> tuple[str, ...]:
    """Without their partition."""
    return tuple(dict.fromkeys(unquote(tag[1:].rpartition(":")[2]) for tag in tags if tag[:1] == "/"))


def sources(tags: Iterable[str]) -> tuple[str, ...]:
    """The keys, tables and rows that an entry is built on or, where there were too many, their families."""
    return tuple(dict.fromkeys(filter(None, map(_source, tags))))


def changes(tags: Iterable[str]) -> tuple[str, ...]:
    """What has happened, if these tags have changed."""
    return tuple(dict.fromkeys(map(_change, tags)))


def _source(tag: str) -> str | None:
    if tag[:1] == "#":
        return masked(tag[1:])
    if not is_data(data := tag.removeprefix("~")):
        return _FAMILIES[tag[:2]].format(masked(tag[2:])) if tag[:2] in _FAMILIES else None
    if is_schema(data) or data.endswith(":"):  # these come with every table, and with every row
        return None
    rows, _, column = data.partition(":")[2].partition("/")
    pin = rows.removesuffix("+").partition("=")[0]
    what = f"rows of {_table(data)} by {unquote(pin)}" if pin else _table(data)
    if column:
        return f"the column {unquote(column)} of {what}"
    return f"inserts and deletes in {what}" if rows.endswith("+") else what


def _change(tag: str) -> str:
    if tag[:1] == "#":
        return f"the key {masked(tag[1:])}"
    if is_users(tag):
        return f"the tag {user_tags([tag])[0]}"
    if tag[:1] == "/":
        return f"the path {paths([tag])[0]}"
    if source := _source(tag):
        return source
    name = unsplit(tag.removeprefix("~"))
    if is_data(name):
        return (
            "the database's schema, or writes that were lost"
            if is_schema(name)
            else f"many rows of {_table(name)}"
        )
    if name == EVERYTHING:
        return "the whole cache, as by cache.clear()"
    return f"all entries of {unquote(name[1:]).replace('%s', '{}')}, as by its clear()"


def _table(tag: str) -> str:
    return table_of(tag) if tag == "$*" else f"the table {table_of(tag)}"
