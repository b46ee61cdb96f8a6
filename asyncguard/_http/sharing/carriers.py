"""What outer middleware has left in `request.state`, the scope and context variables. See decision.py."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from inspect import ismemberdescriptor
from itertools import islice
from operator import attrgetter
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from starlette.types import Scope

from asyncguard._http.rules import known
from asyncguard._http.rules.variants import digest
from asyncguard._http.sharing.identity import Tenants, is_authenticated, is_bare_guest

Name = str | ContextVar[Any]
"""As in `vary` and `shared`: "state:account", "scope:config", "context:locale", or the variable itself."""

LITESTAR = "_ls_connection_state"

_TENANTS = [f"{place}:{name}" for place in ("state", "scope") for name in known.TENANTS.texts]
USUAL_SCOPE = frozenset(map(sys.intern, known.SCOPE.texts))  # as a scope's keys are, for a quicker test
_MOST_PARTS = 500
_SCALARS = (str, bytes, int, float, Decimal, UUID, Enum, PurePath, date, time, timedelta, tzinfo, type(None))
_COLLECTIONS = (set, frozenset, list, tuple, deque, dict)
_MISSING = object()


@dataclass(slots=True)
class Common:
    """What is the same for every visitor: what `shared` names, and what was there before any request."""

    shared: tuple[Name, ...]
    made_in: Context  # where the `Cache` was made
    lifespan: Context = field(default_factory=Context)
    state: dict[str, Any] = field(default_factory=dict)  # the lifespan's


class Carried(NamedTuple):
    names: tuple[str, ...] = ()  # for the key
    values: str = ""  # for the key: a digest of those that `vary` names
    withheld: tuple[str, ...] = ()
    unknown_variable: str | None = None


class Carriers:
    """Sorts them for the requests under one rule."""

    def __init__(
        self, common: Common, tenants: Tenants, vary: tuple[Name, ...], *, anyone: bool, is_anonymous: bool
    ) -> None:
        self._common = common
        self._tenants = tenants
        self._anyone = anyone
        self._is_anonymous = is_anonymous
        self._vary = frozenset(vary).union(set(_TENANTS).difference(common.shared))
        # Two variables may have one name.
        self._labels = {each: f"{index}:{text_of(each)}" for index, each in enumerate(vary)}

    def sort(self, scope: Scope) -> Carried:
        entries, vary, lifespan = self._of_the_scope(scope), self._vary, self._common.state
        for name, value in (scope.get("state") or {}).items():
            if lifespan.get(name, _MISSING) is not value and name != LITESTAR:
                entries.append((f"state:{name}", value))
        for variable, value in copy_context().items():
            if not is_known(variable) or variable in vary or text_of(variable) in vary:
                entries.append((variable, value))
        return self._sort(entries)

    def _of_the_scope(self, scope: Scope) -> list[tuple[Name, Any]]:
        if not (names := scope.keys() - USUAL_SCOPE):
            return []
        if self._anyone and self._is_anonymous:
            names -= {"auth", "session", "user"}  # The app is given a guest's.
        elif not self._anyone:  # A session or a user that has come this far is in the key.
            names -= {"auth", "session", "user"} if is_authenticated(scope.get("user")) else {"session"}
        elif not scope.get("session"):
            names -= {"session"}
        return [(f"scope:{name}", value) for name, value in scope.items() if name in names]

    def _sort(self, entries: list[tuple[Name, Any]]) -> Carried:
        names, withheld, values = [], [], dict[str, str]()
        for name, value in entries:
            text = text_of(name)
            if name in self._vary or text in self._vary:
                label = self._labels.get(name, text)
                if label not in values and (content := _content(value)) is not None:
                    values[label] = content
                    continue
            elif name in self._common.shared or text in self._common.shared:
                continue
            elif (mark := self._mark(name, value)) is not None:
                names.append(f"{text}={mark}")
                continue
            if isinstance(name, ContextVar):
                return Carried(unknown_variable=name.name)
            names.append(text)
            withheld.append(text)
        return Carried(
            tuple(sorted(names)), digest(sorted(values.items())) if values else "", tuple(withheld)
        )

    def _mark(self, name: Name, value: object) -> str | None:
        """A word that stands for the value in a key, if that makes no copy for each visitor."""
        if value is None or type(value) is bool:
            return str(value)
        if is_bare_guest(value):
            return type(value).__name__
        common = self._common
        if isinstance(name, ContextVar) and (
            common.made_in.get(name, _MISSING) is value or common.lifespan.get(name, _MISSING) is value
        ):
            return "as at the start"
        return "the partition" if self._tenants.is_held_by(name, value) else None


def text_of(name: Name) -> str:
    return name if isinstance(name, str) else f"context:{name.name}"


@lru_cache(maxsize=1024)
def is_known(variable: ContextVar[Any]) -> bool:
    """Whether it belongs to tracing, logging or the like. A name that an app might use too is not enough."""
    for text in known.VARIABLES.texts:
        module, _, path = text.partition(":")
        with suppress(KeyError, AttributeError):
            if attrgetter(path)(sys.modules[module]) is variable:
                return True
    return variable.name.encode(errors="replace") in known.VARIABLE_NAMES


def _content(value: object) -> str | None:
    """The whole of a value as text, the same in every process. None if it cannot be looked into."""
    with suppress(TypeError, RecursionError):
        if len(parts := list(islice(_parts(value, set()), _MOST_PARTS))) < _MOST_PARTS:
            return ascii(parts)
    return None


def _parts(value: Any, seen: set[int]) -> Iterator[object]:
    if isinstance(value, _SCALARS):
        yield str.__str__(value) if isinstance(value, str) else value  # A subclass's repr may mask its text.
        return
    if callable(value):
        raise TypeError
    yield type(value).__qualname__
    if id(value) in seen:
        return
    if isinstance(value, set | frozenset):
        items = sorted(value)
    elif isinstance(value, list | tuple | deque):
        items = list(value)
    else:
        items = [each for pair in _fields(value).items() for each in pair]
    if isinstance(value, _COLLECTIONS) and (attributes := getattr(value, "__dict__", None)):
        items.append(attributes)  # which a subclass has beside its items
    yield len(items)
    for item in items:
        yield from _parts(item, seen | {id(value)})


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    slots = (each for cls in type(value).__mro__ for each in vars(cls).values() if ismemberdescriptor(each))
    found = {each.__name__: getattr(value, each.__name__, None) for each in slots}
    found |= found.pop("__dict__", None) or getattr(value, "__dict__", {})
    if not found:
        raise TypeError
    if (state := found.get("_sa_instance_state")) is not None:
        # SQLAlchemy's record is no part of the row. But a commit empties the row, whose id is then only here.
        found["_sa_instance_state"] = state.identity
    return dict(sorted(found.items()))
