"""The entries that one call of a function's `invalidate` means: each id of a list, in each spelling."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView, Sequence
from datetime import date, time
from decimal import Decimal
from enum import Enum
from inspect import Parameter, Signature
from itertools import islice, product
from math import prod
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

from asyncguard._annotations import UNIONS
from asyncguard._keys.codegen import VARIADIC, Arguments, FunctionBuilder, pack
from asyncguard._keys.ids import usual_values
from asyncguard._keys.typed import MAX_VALUES

_SINGLE_VALUES = (int, str, UUID, float, Decimal, date, time, Enum, type(None))
_LISTS = (list, tuple, set, frozenset, range)
_MOST_SPELLINGS = 256  # of one call. They multiply with each argument.
_MOST_GUESSES = 1000  # of combinations of items, where no annotation says that the lists hold ids


def key_arguments(
    function: str, parameters: Sequence[Parameter], ignored: Collection[str]
) -> Callable[[tuple[Any, ...], Mapping[str, Any]], Arguments]:
    """What turns the arguments of `invalidate`, `inspect` or `key` into the function's own.

    It takes the parameters that are in the key, all of them, and puts None for the ignored ones.
    """
    in_key = [Parameter(each.name, each.kind) for each in parameters if each.name not in ignored]
    tolerated = [
        Parameter(each.name, each.kind)
        if each.kind is Parameter.VAR_KEYWORD
        else Parameter(each.name, Parameter.KEYWORD_ONLY, default=None)
        for each in parameters
        if each.name in ignored and each.kind is not Parameter.VAR_POSITIONAL
    ]
    accepted = sorted([*in_key, *tolerated], key=lambda parameter: parameter.kind)
    bind: Callable[..., Arguments] = FunctionBuilder(function, accepted).returning(pack(parameters, ignored))

    def complete(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        try:
            return bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"{error}. To name an entry, pass exactly the arguments in its key, even those with "
                f"a default: {Signature(in_key)}. To drop many entries at once, such as every page "
                "of a list, give them tags= and call cache.invalidate_tags(...)."
            ) from None

    return complete


class Targets:
    """`names` are the parameters that are in the key whole, and `member` the one that a filter is given."""

    def __init__(self, parameters: Sequence[Parameter], names: Collection[str], member: str | None) -> None:
        self._member = member
        self._parameters: dict[int | str, Parameter] = {
            parameter.name if parameter.kind is Parameter.KEYWORD_ONLY else place: parameter
            for place, parameter in enumerate(parameters)
            if parameter.name in names and parameter.kind not in VARIADIC
        }

    def is_exact(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether each argument has its annotated type, and every spelling of it has the same key."""
        for place, parameter in self._parameters.items():
            kind = type(args[place] if isinstance(place, int) else kwargs[place])
            if kind is not parameter.annotation or kind is str:
                return False
        return True

    def has_wildcard(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether "*" stands where a number or a UUID belongs."""
        for place, parameter in self._parameters.items():
            value = args[place] if isinstance(place, int) else kwargs[place]
            if type(value) is str and value == "*" and parameter.annotation in (int, UUID):
                return True
        return False

    def calls(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Arguments]:
        """One for each item, where a list stands in place of one value."""
        items = self._sure_items if self.are_too_many(args, kwargs) else self._items
        return list(self._combinations(args, kwargs, items))

    def are_too_many(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether `calls` leaves some out: three lists of 100 are one entry, or else a million."""
        given = (
            (each, args[place] if isinstance(place, int) else kwargs[place])
            for place, each in self._parameters.items()
        )
        lists = [value for each, value in given if self._is_guess(each, value) and value]
        if any(type(each) is range and each[_MOST_GUESSES:] for each in lists):
            return True
        return len(lists) > 1 and prod(len(each) + 1 for each in lists) > _MOST_GUESSES

    def spellings(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Arguments]:
        """The call itself, and then those that may ask for the same row."""
        # Arguments mostly arrive all as text or all parsed, so those two come before the limit.
        return [
            (args, kwargs),
            *self._combinations(args, kwargs, lambda *given: _values(*given)[:2][-1:]),
            *self._combinations(args, kwargs, lambda *given: _values(*given)[-1:]),
            *islice(self._combinations(args, kwargs, _values), _MOST_SPELLINGS),
        ]

    def _combinations(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], choices: Callable[[Parameter, Any], list[Any]]
    ) -> Iterable[Arguments]:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for values in product(*(choices(each, given[place]) for place, each in self._parameters.items())):
            chosen = given | dict(zip(self._parameters, values, strict=True))
            yield tuple(chosen[place] for place in range(len(args))), {name: chosen[name] for name in kwargs}

    def _is_guess(self, parameter: Parameter, value: Any) -> bool:
        return parameter.annotation is Any and parameter.name != self._member and type(value) in _LISTS

    def _sure_items(self, parameter: Parameter, value: Any) -> list[Any]:
        return [value] if self._is_guess(parameter, value) else self._items(parameter, value)

    def _items(self, parameter: Parameter, value: Any) -> list[Any]:
        is_list = type(value) in _LISTS or (
            isinstance(value, (*_LISTS, deque, dict)) and _takes_one_value(parameter.annotation)
        )
        if not is_list and not isinstance(value, Iterator | MappingView):
            return [value]
        if parameter.name == self._member:
            return list(value)
        if not (parameter.annotation is Any or _takes_one_value(parameter.annotation)):
            return [value]
        # Nothing enforces an annotation, so the function may have been called with the list itself.
        whole = [value] if type(value) is range or (is_list and len(value) < MAX_VALUES) else []
        is_list_of_ids = parameter.annotation is not Any or not whole
        return [*whole, *(item for item in value if is_list_of_ids or isinstance(item, _SINGLE_VALUES))]


def _values(parameter: Parameter, value: Any) -> list[Any]:
    if type(value) is parameter.annotation and type(value) in (int, UUID):
        return [value]
    return list({(type(each), str(each)): each for each in usual_values(value)}.values())


def _takes_one_value(annotation: Any) -> bool:
    if get_origin(annotation) in UNIONS:
        return all(map(_takes_one_value, get_args(annotation)))
    annotation = getattr(annotation, "__supertype__", annotation)
    return get_origin(annotation) is Literal or (
        isinstance(annotation, type) and issubclass(annotation, _SINGLE_VALUES)
    )
