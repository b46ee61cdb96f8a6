"""Templates such as "user:{user_id}" and "{self.tenant}:{id}", and the text of a value in one."""

import re
import string
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any, NamedTuple

from asyncguard._keys.escaping import (
    KEPT_PUNCTUATION,
    digest,
    escape_text,
    is_safe,
    percent_encode,
    shorten,
)
from asyncguard._keys.typed import enum_suffix, plain, scalar_of, typed_text
from asyncguard._secrets import note_template

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")


class Field(NamedTuple):
    name: str
    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.name, *self.path))

    def read(self, value: Any) -> Any:
        """Follow the path through attributes and the items of mappings. Any part of None is None."""
        for step in self.path:
            value = self.step(value, step)
        return value

    def step(self, value: Any, step: str) -> Any:
        if value is None:
            return None
        # A dict's items come first, for "items" and "values". A request is a mapping too,
        # but there the attributes are meant.
        if type(value) is dict or (isinstance(value, dict) and step in value):
            return self._item(value, step)
        try:
            return getattr(value, step)
        except AttributeError:
            return self._item(value, step)

    def _item(self, value: Any, step: str) -> Any:
        if isinstance(value, Mapping) and step in value:
            return value[step]
        raise AttributeError(
            f"The template field {{{self}}} cannot be read: "
            f"{type(value).__qualname__} has no attribute or item {step!r}."
        )


class Template:
    """Literals with fields between them: there is always one more literal than there are fields.

    `names` are what a field may start with (None allows any), and `option` is what errors call it.
    """

    def __init__(self, text: str, names: Collection[str] | None, *, option: str) -> None:
        if not isinstance(text, str):
            raise TypeError(
                f'{option} takes a template such as "user:{{user_id}}", not a {type(text).__name__}.'
            )
        self.text = text
        self._option = option
        self.literals = [""]
        self.fields: list[Field] = []
        self._parse()
        for field in self.fields:
            if names is not None and field.name not in names:
                choices = f"Use one of: {', '.join(names)}." if names else "There are none: remove the field."
                raise self.error(f"names {field.name!r}, which is not a parameter. {choices}")
        note_template(self.literals, [str(field) for field in self.fields])
        self.is_one_field = self.literals == ["", ""]

    def render(self, values: Mapping[str, Any]) -> str:
        """The text with nothing escaped, as a tag is."""
        text = self.literals[0]
        for field, literal in zip(self.fields, self.literals[1:], strict=True):
            text += tag_text(field.read(values[field.name])) + literal
        return text

    def value(self, values: Mapping[str, Any]) -> Any:
        """The value itself if the template is one field and nothing else; otherwise the text."""
        if self.is_one_field:
            return self.fields[0].read(values[self.fields[0].name])
        return self.render(values)

    def key_separators(self) -> str:
        """Check that this makes unambiguous keys, and give the extra characters its fields must escape."""
        if not all(is_safe(literal) and "%" not in literal for literal in self.literals):
            raise self.error(
                'holds whitespace, a control character, a literal brace or "%". Use ":" instead.'
            )
        separators = set()
        for literal in self.literals[1:-1]:
            if not (punctuation := _PUNCTUATION.search(literal)):
                raise self.error(
                    "has no punctuation between two fields, so (1, 23) and (12, 3) could share a key. "
                    'Put ":" between them.'
                )
            separators.add(punctuation[0])
        # With these, "user-{name}" cannot reach into the keys of "user-{name}-posts".
        separators.update(literal[-1:] for literal in self.literals[:-1])
        return "".join(character for character in KEPT_PUNCTUATION if character in separators)

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self._option}={self.text!r} {problem}")

    def _parse(self) -> None:
        if not self.text:
            raise self.error('is empty. Write a template such as "user:{user_id}".')
        try:
            pieces = list(string.Formatter().parse(self.text))
        except ValueError as error:
            raise self.error(f"is not a template ({error}). Write each field as {{name}}.") from None
        for literal, field, spec, conversion in pieces:
            self.literals[-1] += literal
            if field is None:
                continue
            name, *path = steps = field.split(".")
            if spec or conversion or not all(step.isidentifier() for step in steps):
                raise self.error(
                    "has a field that is not {name} or {name.attribute}. "
                    "Remove any position, index, format or conversion."
                )
            self.fields.append(Field(name, tuple(path)))
            self.literals.append("")


def escape(value: object) -> str:
    """One value as a key template renders it, in at most 512 characters."""
    return shorten(field_text(value))


def field_text(value: object, separators: str = "") -> str:
    """`separators` are those of `KEPT_PUNCTUATION` that the template uses to set its fields apart."""
    text = value if type(value) is str else _own_text(value)
    if text is None:
        return "%none" if value is None else "%v" + digest(typed_text(value))
    text = escape_text(text) or "%empty"
    for separator in separators:
        text = text.replace(separator, percent_encode(separator))
    return text


def tag_text(value: object) -> str:
    """A value in a tag or a member: not escaped, so that `invalidate_tags(f"user:{id}")` matches."""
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
