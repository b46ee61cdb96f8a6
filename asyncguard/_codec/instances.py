"""Shapes of records that keep their state in `__dict__` and slots.

State is read and written directly, so no `__init__`, validator, converter or `__setattr__` runs again.
The parts are the fields in `__dict__`, the slots, and last a part that is `None` for a regular instance.
An instance with an attribute more or less has its whole state in that last part instead.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from inspect import getattr_static, isdatadescriptor
from keyword import iskeyword
from types import MemberDescriptorType
from typing import Any

from asyncguard._codec.contract import Shape

_FIELDS_SET = "__pydantic_fields_set__"
# A hash that is kept on the instance would be wrong under another process's hash seed.
_CACHED_HASH = "_attrs_cached_hash"
_STRUCT_CACHED_HASH = "__msgspec_cached_hash__"
# What Box[int](...) leaves on a Box: a note for introspection, and not data.
_GENERIC_ALIAS = "__orig_class__"


def slots_of(cls: type) -> dict[str, Any]:
    names = {name for base in cls.__mro__ for name in vars(base)} - {_STRUCT_CACHED_HASH}
    found = {name: getattr_static(cls, name) for name in sorted(names)}
    return {
        name: slot
        for name, slot in found.items()
        if type(slot) is MemberDescriptorType and slot.__objclass__ in cls.__mro__
    }


def instance_shape(cls: type, fields: Sequence[str], new: Callable[[Any], Any], *, frozen: bool) -> Shape:
    layout = _Layout(cls, fields, new)
    names = (*layout.in_dict, *layout.slots)
    return Shape(layout.split, layout.compile_build(), frozen=frozen, part_names=names)


class _Layout:
    def __init__(self, cls: type, fields: Sequence[str], new: Callable[[Any], Any]) -> None:
        self.cls = cls
        self.new = new
        self.slots = slots_of(cls)
        self.has_dict = cls.__dictoffset__ != 0
        self.in_dict = tuple(name for name in fields if name not in self.slots)
        self.readers = [slot.__get__ for slot in self.slots.values()]
        self.has_cached_hash = _CACHED_HASH in self.slots
        self.bits = {name: 1 << position for position, name in enumerate(fields)}
        self.bit_mask = lru_cache(256)(self._bit_mask)
        self.fields_set_at = (
            [*self.in_dict, *self.slots].index(_FIELDS_SET) if _FIELDS_SET in self.slots else None
        )

    def split(self, record: Any) -> list[Any]:
        attributes = record.__dict__ if self.has_dict else {}
        if tuple(attributes) != self.in_dict or self.has_cached_hash:
            return self._split_irregular(record, attributes)
        try:
            parts: list[Any] = [*attributes.values(), *[read(record) for read in self.readers], None]
            if self.fields_set_at is not None:
                parts[self.fields_set_at] = self.bit_mask(frozenset(parts[self.fields_set_at]))
        except (AttributeError, KeyError):  # an empty slot, or an extra among the fields that are set
            return self._split_irregular(record, attributes)
        return parts

    def _bit_mask(self, names: frozenset[str]) -> int:
        return sum(self.bits[name] for name in names)

    def _names_in(self, bit_mask: int) -> set[str]:
        return {name for name, bit in self.bits.items() if bit & bit_mask}

    def _split_irregular(self, record: Any, attributes: dict[str, Any]) -> list[Any]:
        state = dict(attributes)
        for name, slot in self.slots.items():
            with suppress(AttributeError):
                state[name] = slot.__get__(record)
        state.pop(_GENERIC_ALIAS, None)
        if _CACHED_HASH in state:
            state[_CACHED_HASH] = None
        return [*[None] * (len(self.in_dict) + len(self.slots)), state]

    def _build_irregular(self, state: dict[str, Any]) -> Any:
        record = self.new(self.cls)
        for name, value in dict.items(state):
            if name in self.slots:
                self.slots[name].__set__(record, value)
            else:
                record.__dict__[name] = value
        return record

    def _is_assignable(self, name: str) -> bool:
        """Whether `record.name = value`, which is the fastest way, would run none of the user's code."""
        return (
            getattr_static(self.cls, "__setattr__") is object.__setattr__
            and name.isascii()
            and name.isidentifier()
            and not iskeyword(name)
            and (name in self.slots or not isdatadescriptor(getattr_static(self.cls, name, None)))
        )

    def compile_build(self) -> Callable[..., Any]:
        """Generate straight-line code, as dataclasses does: a loop over the fields takes twice as long."""
        scope: dict[str, Any] = {
            "cls": self.cls,
            "new": self.new,
            "build_irregular": self._build_irregular,
            "names_in": lru_cache(256)(self._names_in),
        }
        part = {name: f"part{position}" for position, name in enumerate([*self.in_dict, *self.slots])}
        lines = ["if state is not None: return build_irregular(state)", "record = new(cls)"]
        if all(map(self._is_assignable, self.in_dict)):
            lines += [f"record.{name} = {part[name]}" for name in self.in_dict]
        else:
            scope["set_dict"] = next(
                vars(base)["__dict__"].__set__ for base in self.cls.__mro__ if "__dict__" in vars(base)
            )
            items = ", ".join(f"{name!r}: {part[name]}" for name in self.in_dict)
            lines.append(f"set_dict(record, {{{items}}})")
        for name, slot in self.slots.items():
            value = f"names_in({part[name]}).copy()" if name == _FIELDS_SET else part[name]
            if self._is_assignable(name):
                lines.append(f"record.{name} = {value}")
            else:
                scope[f"set_{part[name]}"] = slot.__set__
                lines.append(f"set_{part[name]}(record, {value})")
        header = f"def build({', '.join([*part.values(), 'state'])}):"
        exec("\n    ".join([header, *lines, "return record"]), scope)
        build: Callable[..., Any] = scope["build"]
        return build
