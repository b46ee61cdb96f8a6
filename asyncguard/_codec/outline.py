"""A payload as a person may read it, in a process that has none of the application's classes.

A payload names a class only by its fingerprint. A process that has the class can give its `Layout`.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta, timezone
from enum import Enum
from functools import partial
from typing import Any

from msgspec import Struct

from asyncguard._codec import BUILT_IN, libraries
from asyncguard._codec.contract import Shape, Undecodable, Unencodable
from asyncguard._codec.payload import decoder
from asyncguard._codec.signed_pickle import is_signed_pickle
from asyncguard._codec.standard import STANDARD
from asyncguard._codec.table import TABLE, Tag
from asyncguard._secrets import HIDDEN, is_secret

_SECRET = "_secret_value"  # pydantic's secrets are stored with this name, so no layout is needed to find one
_EXTRA = "__pydantic_extra__"
_STANDARD: dict[Tag, Shape] = dict(STANDARD.values())
# A datetime cannot be built around a `Record`.
_PLAIN_FORMS: dict[str, Callable[..., timezone | str]] = {
    "TzInfo": lambda seconds: timezone(timedelta(seconds=seconds)),
    "FixedOffset": timezone,
    "quoted_name": lambda text, _quote: text,  # the keys of `row._asdict()`
}


class Layout(Struct, frozen=True):
    name: str
    parts: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()  # the fields that its own repr leaves out
    is_enum: bool = False


class Label(str):
    """Text that stands for a value."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


_HIDDEN = Label(HIDDEN)


@dataclasses.dataclass(eq=False, repr=False)
class Record:
    name: str | None
    fields: dict[str, Any] | list[Any]  # a list if their names are not known

    def __repr__(self) -> str:
        if isinstance(self.fields, dict):
            items = [f"{name}={item!r}" for name, item in self.fields.items()]
        else:
            items = [repr(item) for item in self.fields]
        return f"{self.name or '<record>'}({', '.join(items)})"


def layouts(fingerprints: Sequence[str]) -> dict[str, Layout]:
    """Of those that this process has. Fingerprints are in hexadecimal."""
    wanted = set(fingerprints)
    return {
        tag.hex(): Layout(cls.__qualname__, shape.part_names, _hidden_fields(cls), issubclass(cls, Enum))
        for cls, (tag, shape) in TABLE.by_class.copy().items()
        if isinstance(tag, bytes) and tag.hex() in wanted
    }


def outline(payload: bytes, known: Mapping[str, Layout]) -> tuple[Any, set[str]]:
    """The value with a `Record` for each instance, and the fingerprints that are not `known`."""
    unknown = set()

    def find(tag: Tag) -> Shape:
        if isinstance(tag, int):
            name = libraries.value_type_name(tag)
            return Shape(tuple, _PLAIN_FORMS.get(name or "") or (lambda *parts: Record(name, list(parts))))
        if (layout := known.get(tag.hex())) is None:
            unknown.add(tag.hex())
        return Shape(tuple, partial(_record, layout))

    if is_signed_pickle(payload):
        raise Undecodable("it is pickled")
    try:
        return _without_secrets(decoder(_STANDARD, find)(payload)), unknown
    except Exception:
        raise Undecodable("it is not in the built-in codec") from None


def outline_of(value: Any) -> Any:
    """The same for a value that this process holds."""
    try:
        payload = BUILT_IN.encode(value, "")
        return outline(payload, layouts(list(outline(payload, {})[1])))[0]
    except (Unencodable, Undecodable):
        return Label(f"<{type(value).__qualname__}>")


def _without_secrets(value: Any, is_nameless: bool = False) -> Any:
    """Any text in a field whose name is not known may be a secret. A dict's keys name its items."""
    if isinstance(value, Record):
        return Record(value.name, _without_secrets(value.fields, value.name is None))
    if isinstance(value, dict):
        return {
            _without_secrets(name): _HIDDEN if _names_a_secret(name) else _without_secrets(item, is_nameless)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset | deque):
        return type(value)(_without_secrets(item, is_nameless) for item in value)
    return _HIDDEN if is_nameless and isinstance(value, str | bytes | bytearray) else value


def _names_a_secret(key: object) -> bool:
    return isinstance(key, str | bytes) and is_secret(repr(key))


def _record(layout: Layout | None, *parts: Any) -> Record | Label:
    state = parts[-1] if parts and type(parts[-1]) is dict else None  # see instances.py
    if state is not None and _SECRET in state:
        return _HIDDEN
    if layout is None:
        return Record(None, list(parts))
    if layout.is_enum:
        is_flag = type(parts[0]) is not str
        return Record(layout.name, list(parts)) if is_flag else Label(f"{layout.name}.{parts[0]}")
    if state is not None and len(parts) > len(layout.parts):
        return Record(layout.name, _as_shown(state, layout))
    return Record(layout.name, _as_shown(dict(zip(layout.parts, parts, strict=False)), layout))


def _as_shown(state: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """Without what libraries keep on an instance for themselves."""
    return {
        name: _HIDDEN if name in layout.hidden else item
        for name, item in (state | (state.get(_EXTRA) or {})).items()
        if not name.startswith(("__", "_attrs_"))
    }


def _hidden_fields(cls: Any) -> tuple[str, ...]:
    if libraries.is_pydantic_model(cls):
        return tuple(name for name, field in cls.model_fields.items() if not field.repr)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else getattr(cls, "__attrs_attrs__", ())
    return tuple(field.name for field in fields if not field.repr)
