"""A call's variant: text for whatever can change its value, and is not in its key.

That is the subclass of `self`, which pydantic fields were set, the order of a dict, a type or an
attribute that the key's text hides, and a tag field that the key does not settle. The text only has to tell
apart calls that share a key. It is empty in the plain case, and the same in every process.
"""

import re
from collections import deque
from collections.abc import Sequence
from enum import Enum
from functools import cached_property, lru_cache
from inspect import Parameter, isroutine
from secrets import token_hex
from types import MappingProxyType, NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin
from uuid import UUID

from asyncguard._annotations import UNIONS
from asyncguard._codec.instances import slots_of
from asyncguard._codec.records import field_names
from asyncguard._keys.compiler import Compiler, KeyFormat
from asyncguard._keys.names import class_name
from asyncguard._keys.template import Field, tag_text
from asyncguard._keys.typed import attributes_of, scalar_of, typed_text

_LEAVES = frozenset({NoneType, bool, int, float, str, bytes, UUID})
_SEQUENCES = (list, tuple, set, frozenset, Sequence)
_ID = re.compile(r"-?[0-9]+|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST_CLASSES = 1000


class Sources(NamedTuple):
    """Where a function's variants can come from."""

    receiver: str | None  # `self` or `cls`, if the key does not hold its class
    values: list[Field]  # of the key
    tags: list[Field]

    @classmethod
    def of(
        cls, parameters: Sequence[Parameter], form: KeyFormat, tags: Sequence[Field], batch_id: str | None
    ) -> "Sources":
        """The ids of a batch are matched to its rows by key, so there one key is one id."""
        by_name = {parameter.name: parameter for parameter in parameters}
        first = next(iter(by_name), "")
        return cls(
            first if first in ("self", "cls") and Field(first) not in form.fields else None,
            [
                field
                for field in dict.fromkeys(form.fields)
                if field.name != batch_id and (field.path or _may_vary(by_name[field.name], form.typed))
            ],
            [
                tag
                for tag in dict.fromkeys(tags)
                if tag.name in by_name
                and not any(tag[0] == name and tag.path[: len(path)] == path for name, path in form.fields)
            ],
        )


class VariantCompiler(Compiler):
    """Its `key` gives a key and a variant, as a second call would add a fifth to a memory hit."""

    def __init__(self, name: str, parameters: Sequence[Parameter], sources: Sources, is_typed: bool) -> None:
        super().__init__(name, parameters)
        self._sources = sources
        self._is_typed = is_typed

    def _variant_inputs(self) -> tuple[Sequence[Field], Sequence[str]]:
        return self._sources.tags, self._subclass_text

    @cached_property
    def _subclass_text(self) -> list[str]:
        return [self._subclass(self._sources.receiver)] if self._sources.receiver else []

    def _variant(self) -> str:
        receiver, values, tags = self._sources
        parts = [*self._subclass_text]
        parts += [self._value(self._read(field)) for field in values]
        parts += [self.assign(f"{self.constant(tag_text)}({self._read(field)})") for field in tags]
        if len(parts) > 1:
            joined = f"{self.constant(repr)}(({', '.join(parts)}))"
            # A subclass alone is common, and its text is ready.
            usual, others = (parts[0], parts[1:]) if receiver else ("''", parts)
            parts = [f"{joined} if {' or '.join(others)} else {usual}"]
        return f"({parts[0]})"

    def _subclass(self, receiver: str) -> str:
        cls = f"{self.constant(type)}({receiver})"
        if receiver == "cls":
            cls = f"cls if {self.constant(isinstance)}(cls, {self.constant(type)}) else {cls}"
        subclasses = _Subclasses(self.name.rpartition(".")[0])
        cls, texts = self.assign(cls), self.constant(subclasses.texts)
        return self.assign(
            f"{texts}[{cls}] if {cls} in {texts} else {self.constant(subclasses.learn)}({cls})"
        )

    def _value(self, value: str) -> str:
        is_text = self._is(value, str)
        if not self._is_typed:  # and quickly seen to be neither a number nor a UUID
            is_text += f" and {value} >= ':' and {self.constant(len)}({value}) != 36"
        general = self.constant(_shape if self._is_typed else _type_and_shape)
        return self.assign(f"'' if {self._is(value, int)} or {is_text} else {general}({value})")


class _Subclasses:
    """The text for each class that has called one method. That of the defining class is empty."""

    def __init__(self, defining: str) -> None:
        self._defining = defining
        self.texts: dict[type, str] = {}

    def learn(self, cls: type) -> str:
        namesakes = [base for base in cls.__mro__ if base.__qualname__ == self._defining]
        text = "" if namesakes[-1:] == [cls] else _class_text(cls)
        if len(self.texts) >= _MOST_CLASSES:  # They are made without end, and must be free to go.
            return token_hex(8)
        if text in self.texts.values():  # No other process could tell which of the two this is.
            text += token_hex(8)
        return self.texts.setdefault(cls, text)


def _class_text(cls: type) -> str:
    """A factory gives one name to all its classes, and they differ in what it sets on them."""
    if "<locals>" not in cls.__qualname__:
        return class_name(cls)
    settings = [
        (name, class_name(value) if isinstance(value, type) else value)
        for name, value in vars(cls).items()
        if isinstance(value, str | int | type) and not name.startswith("__")
    ]
    return class_name(cls) + repr(settings)


def _type_and_shape(value: Any) -> str:
    """A template writes 42 and "42" alike, and True and "True". An id is plain in its own type."""
    cls: type = type(value)
    if cls is str:
        return "str" if _ID.fullmatch(value) else ""
    if value is None or isinstance(value, UUID):
        return ""
    if scalar := scalar_of(cls):
        return scalar.label
    if cls is float or cls is bool or isinstance(value, Enum):
        return class_name(cls)
    if isinstance(value, (str, int, float)):
        if (slots := _added_slots(cls)) or getattr(value, "__dict__", None):
            return class_name(cls) + _state_text(attributes_of(value) | _slot_values(value, slots))
        return class_name(cls)
    return _shape(value)


def _shape(value: Any) -> str:
    """What `typed_text` leaves out. The key is made first, so the value is within its limits."""
    cls: type = type(value)
    if _is_leaf(cls) or isinstance(value, type):
        return ""
    parts = _item_shapes(value) + _attribute_shapes(value)
    return f"({','.join(parts)})" if any(parts) else ""


def _item_shapes(value: Any) -> list[str]:
    if isinstance(value, (dict, MappingProxyType)):
        pairs = dict.items(value) if isinstance(value, dict) else value.items()
        order = [typed_text(name) for name, _ in pairs] if len(pairs) > 1 else []
        return order + [_shape(each) for pair in pairs for each in pair if type(each) not in _LEAVES]
    if isinstance(value, (list, tuple, deque)):
        return [_shape(item) for item in value if type(item) not in _LEAVES]
    if isinstance(value, (set, frozenset)):
        return sorted(typed_text(item) + shape for item in value if (shape := _shape(item)))
    return []


def _attribute_shapes(value: Any) -> list[str]:
    cls: type = type(value)
    if cls in (dict, list, tuple):
        return []
    parts = [_shape(item) for _, item in sorted(attributes_of(value).items())]
    if hasattr(cls, "__pydantic_fields_set__"):
        parts.append(repr(sorted(value.__pydantic_fields_set__)))
    elif slots := _added_slots(cls):
        parts.append(_state_text(_slot_values(value, slots)))
    return parts


@lru_cache(maxsize=1024)
def _added_slots(cls: type) -> list[str]:
    """Of a subclass of a built-in type, such as the language of a text. A key holds only a record's."""
    slots = slots_of(cls) if field_names(cls) is None else {}
    return [name for name, slot in slots.items() if "__slots__" in vars(slot.__objclass__)]


def _slot_values(value: Any, slots: list[str]) -> dict[str, Any]:
    # SQLAlchemy's column names keep methods there.
    return {name: item for name in slots if not isroutine(item := getattr(value, name, None))}


def _state_text(state: dict[str, Any]) -> str:
    try:
        return typed_text(state) if state else ""
    except (TypeError, ValueError):  # Nothing can show two such values to be alike, so neither is a hit.
        return token_hex(8)


def _is_leaf(cls: Any) -> bool:
    is_class = isinstance(cls, type)
    return is_class and (cls in _LEAVES or issubclass(cls, Enum) or scalar_of(cls) is not None)


def _may_vary(parameter: Parameter, is_typed: bool) -> bool:
    if parameter.kind is Parameter.VAR_KEYWORD:
        return True
    options = _options(parameter.annotation)
    return not all(map(_is_flat, options)) or (not is_typed and len(set(options) - {NoneType}) > 1)


def _options(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return [type(value) for value in get_args(annotation)]
    if get_origin(annotation) in UNIONS:
        return [option for member in get_args(annotation) for option in _options(member)]
    return [annotation]


def _is_flat(annotation: Any) -> bool:
    """Whether it rules out dicts and records, at any depth."""
    if get_origin(annotation) in _SEQUENCES and (items := get_args(annotation)):
        return all(_is_flat(option) for item in items if item is not ... for option in _options(item))
    return _is_leaf(annotation)
