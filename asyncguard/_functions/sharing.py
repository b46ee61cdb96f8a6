"""Functions with equal key templates share their entries, so their types must agree."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from inspect import isabstract
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin

from asyncguard._annotations import UNIONS, Scope, Unresolved, bare, forward_text, return_annotation
from asyncguard._codec.contract import name_of
from asyncguard._core.variants import Terms

_MAX_DEPTH = 6  # an alias may hold itself


class Kind(NamedTuple):
    """One alternative of an annotation. A list of them is a union, and an empty list says nothing."""

    cls: type
    arguments: tuple[list["Kind"], ...] = ()

    def __str__(self) -> str:
        name = self.cls.__qualname__
        return f"{name}[{', '.join(map(_text, self.arguments))}]" if self.arguments else name


class Sharer(NamedTuple):
    name: str
    fields: list[list[Kind]]
    value: list[Kind]
    terms: Terms

    @classmethod
    def of(
        cls, name: str, func: Callable[..., Any], fields: Sequence[Any], terms: Terms, *, is_batch: bool
    ) -> "Sharer":
        hint, scope = return_annotation(func)
        value = _kinds(hint, scope)
        if is_batch:
            maps = [kind for kind in value if issubclass(kind.cls, Mapping)]
            value = [row for kind in maps if len(kind.arguments) == 2 for row in kind.arguments[1]]
        return cls(name, [_kinds(field, scope) for field in fields], value, terms)

    def share_with(self, other: "Sharer") -> None:
        """Have each accept the other's entries, unless one is the other before an edit."""
        if self.name != other.name or "<lambda>" in self.name:
            self.terms.siblings.add(other.terms.version)
            other.terms.siblings.add(self.terms.version)

    def check(self, other: "Sharer", template: str) -> None:
        if not _agree(self.value, other.value):
            raise self._error(other, template, "returns", self.value, other.value)
        for own, others in zip(self.fields, other.fields, strict=False):
            # `int | str` beside `int` is one id that may come as text.
            if own and others and not any(_may_be_same(one, two) for one in own for two in others):
                raise self._error(other, template, "fills it with", own, others)

    def _error(self, other: "Sharer", key: str, verb: str, own: list[Kind], others: list[Kind]) -> TypeError:
        return TypeError(
            f"{self.name} and {other.name} would share the entries of key={key!r}, but the first {verb} "
            f"{_text(own)} and the second {_text(others)}. Begin one template with other text or, if they "
            "are meant to share, give both the same annotation."
        )


def _kinds(hint: Any, scope: Scope, depth: int = 0) -> list[Kind]:
    """None is left out, as it only says that a row may be missing."""
    if (text := forward_text(hint)) and isinstance(scope.evaluate(text), Unresolved):
        return _unresolved_kinds(text, scope, depth)
    hint = bare(hint, scope)
    cls, arguments = get_origin(hint) or hint, get_args(hint)
    if depth > _MAX_DEPTH:
        return []
    if cls in UNIONS or cls is Literal:
        options = map(type, arguments) if cls is Literal else arguments
        return _union([_kinds(option, scope, depth + 1) for option in options if option is not NoneType])
    if cls is Awaitable or cls is Coroutine:
        return _kinds((Any, *arguments)[-1], scope, depth + 1)
    if _says_nothing(cls):
        return []
    return [Kind(cls, tuple(_kinds(argument, scope, depth + 1) for argument in arguments))]


def _says_nothing(cls: Any) -> bool:
    return not isinstance(cls, type) or cls in (Any, object, NoneType) or getattr(cls, "_is_protocol", False)


def _unresolved_kinds(text: str, scope: Scope, depth: int) -> list[Kind]:
    """Each missing name is taken for a class that is known by that name alone."""
    hint = Scope({}, _Missing(scope)).evaluate(text)
    return [] if isinstance(hint, Unresolved) else _kinds(hint, scope, depth + 1)


class _Named:
    """The base of the classes that stand for missing names."""


class _Missing(dict[str, Any]):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        found = self._scope.evaluate(name)
        return type(name, (_Named,), {}) if isinstance(found, Unresolved) else found


def _union(options: list[list[Kind]]) -> list[Kind]:
    return [kind for option in options for kind in option] if all(options) else []


def _agree(ones: list[Kind], others: list[Kind]) -> bool:
    def covers(wide: list[Kind], narrow: list[Kind]) -> bool:
        return all(any(_may_be_same(one, other) for other in wide) for one in narrow)

    return not ones or not others or (covers(ones, others) and covers(others, ones))


def _may_be_same(one: Kind, other: Kind) -> bool:
    return _are_alike(one.cls, other.cls) and all(map(_agree, one.arguments, other.arguments))


def _are_alike(one: type, other: type) -> bool:
    """A subclass is not like its base: it may hold the very fields that the base leaves out."""
    if issubclass(one, _Named) or issubclass(other, _Named):
        # Against a known class, a missing name may be an alias of it.
        return one.__name__ == other.__name__ or issubclass(one, _Named) != issubclass(other, _Named)
    return name_of(one) == name_of(other) or _describes(one, other) or _describes(other, one)


def _describes(general: type, cls: type) -> bool:
    """As `Sequence` does a list, and `dict` a `TypedDict`."""
    return (general is dict or isabstract(general)) and issubclass(cls, general)


def _text(kinds: list[Kind]) -> str:
    return " | ".join(map(str, kinds)) or "Any"
