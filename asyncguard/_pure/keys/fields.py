"""A value as a template's field shows it: escaped in a key, and as it is in a tag."""

from enum import Enum
from typing import Any

from .escaping import digest, escape_text, percent_encode, shorten
from .scalars import scalar_of
from .typed import enum_suffix, plain, typed_text


def escape(value: object) -> str:
    """One value as a key template renders it, in at most 512 characters."""
    return shorten(field_text(value))


def field_text(value: object, separators: str = "") -> str:
    """`separators` are those of `- . @ _` that the template uses to set its fields apart."""
    text = value if type(value) is str else _own_text(value)
    if text is None:
        return "%none" if value is None else "%v" + digest(typed_text(value))
    text = escape_text(text) or "%empty"
    for separator in separators:
        text = text.replace(separator, percent_encode(separator))
    return text


def tag_text(value: object) -> str:
    """What an f-string gives, so that `invalidate_tags(f"user:{id}")` matches."""
    if value is None or type(value) in (str, int, bool):
        return str(value)
    if isinstance(value, str | int | float):
        return str(plain(value))
    if type(value).__str__ is object.__str__:
        raise TypeError(
            f"A value of type {type(value).__qualname__} has no text to put in a tag or a member. "
            'Name one id in the template, as in "user:{user.id}".'
        )
    return str(value)


def _own_text(value: Any) -> str | None:
    cls: type = type(value)
    if cls is int or cls is bool:
        return str(value)
    if isinstance(value, (str, int, float)):
        return str(plain(value))
    if isinstance(value, Enum):
        return cls.__name__ + enum_suffix(value)
    scalar = scalar_of(cls)
    return scalar.text(value) if scalar else None
