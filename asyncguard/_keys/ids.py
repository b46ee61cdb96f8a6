"""When two spellings may be one id. Keys, tags, paths, batches and the filter all ask here.

Only the application knows whether "007" is 7, or "Ann" is "ann". So a read never merges them, and
everything else errs to the safe side: an invalidation drops both, a filter lets both through, and a batch
stores no absence. Text is respelt part by part, between its colons and slashes.

    plain    whole numbers and UUIDs as Python writes them
    folded   the same, and without the case and padding that a database's collation may ignore
"""

import re
import unicodedata
from collections.abc import Callable, Hashable
from enum import Enum
from itertools import filterfalse
from uuid import UUID

_UUID = re.compile(r"(?:urn:uuid:)?\{?([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})\}?")
_UUID_WRITERS = (lambda id: str(id).upper(), lambda id: id.hex, lambda id: id.hex.upper())
# What `int` or pydantic reads as a whole number.
_NUMBER = re.compile(r"([+-]?\d(?:_?\d){0,599})(?:\.0*)?")
_PART = re.compile(r"(?:urn:uuid:)?[^:/]+", re.IGNORECASE)

_FOLDED_PART = (
    r"(?![0-9a-f-]{32}|urn:)[0-9@._+-]*+[a-z][a-z0-9@._+-]*+"
    r"|[1-9][0-9]{0,30}+|0|[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}|"
)
# A quick test that most ids pass. What passes has no other form, plain or folded.
is_folded = re.compile(f"(?:(?:{_FOLDED_PART})(?:[:/]|\\Z))*+").fullmatch


def plain_forms(text: str) -> list[str]:
    """The text, and then its plain form if that differs. Thirty-two digits are a number or a UUID."""
    if is_folded(text):
        return [text]
    return list(dict.fromkeys([text, _respelt(text, str), _respelt(text, None)]))


def folded_forms(text: str) -> list[str]:
    """The text, and then its folded form if that differs."""
    if is_folded(text):
        return [text]
    folded = _without_case(text)
    return list(dict.fromkeys([text, _respelt(folded, str), _respelt(folded, None)]))


def usual_forms(text: str) -> list[str]:
    """The plain forms, and the other ways in which databases and clients write a UUID."""
    others = [_respelt(text, write) for write in _UUID_WRITERS] if len(text) >= 32 else []
    return list(dict.fromkeys([*plain_forms(text), *others]))


def usual_values(value: object) -> list[object]:
    """The value, and the others under which a function may have been given the same id."""
    given = value.value if isinstance(value, Enum) else value
    if isinstance(given, bool) or not isinstance(given, int | str | UUID):
        return [value]
    texts = usual_forms(str(given))
    typed = [parsed for text in texts for parsed in (_number_in(text), uuid_in(text)) if parsed is not None]
    return [value, *texts, *typed]


def path_forms(path: str) -> list[str]:
    """The plain forms, each with and without a final slash."""
    stems = [form.rstrip("/") for form in plain_forms(path)]
    return list(dict.fromkeys([path, *filter(None, stems), *(stem + "/" for stem in stems)]))


def likeness(id: object) -> Hashable:
    """Equal for two ids of any type that may be one: their folded text, without its accents."""
    if type(id) is int or type(id) is bool:  # A dict has one item for 1 and True.
        return str(int(id))
    if isinstance(id, tuple):
        return tuple(map(likeness, id))
    if isinstance(id, Enum):
        return likeness(id.value)
    text = unicodedata.normalize("NFKD", id.decode(errors="replace") if isinstance(id, bytes) else str(id))
    return _respelt(_without_case("".join(filterfalse(unicodedata.combining, text))), str)


def _without_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text.casefold()).strip()


def _respelt(text: str, write_uuid: Callable[[UUID], str] | None) -> str:
    """With None, what can be read both ways is a number."""

    def respell(part: re.Match[str]) -> str:
        number, id = _number_in(part[0]), uuid_in(part[0])
        if id is not None and (write_uuid or number is None):
            return (write_uuid or str)(id)
        return part[0] if number is None else str(number)

    return _PART.sub(respell, text)


def _number_in(text: str) -> int | None:
    return int(found[1]) if (found := _NUMBER.fullmatch(text.strip())) else None


def uuid_in(text: str) -> UUID | None:
    found = len(text) >= 32 and _UUID.fullmatch(text.strip().lower())
    return UUID(found[1]) if found else None
