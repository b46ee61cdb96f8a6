"""`request.state` in a call whose response is meant for everyone.

Outer middleware may have left something about the client there. An entry is shown if it is the lifespan's,
is in the key, or describes nobody. To read any other keeps the page from being shared.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from inspect import ismemberdescriptor
from itertools import islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

from starlette.types import Scope

from asyncguard._http.identity import is_authenticated
from asyncguard._http.lifespan import Lifespan
from asyncguard._http.rules.fields import Headers

TENANT_NAMES = frozenset(
    {"current_tenant", "org", "organization", "site", "tenant", "tenant_id", "workspace"}
)
LITESTAR = "_ls_connection_state"

_MOST_PARTS = 500
_OF_A_RESOURCE = ("__aenter__", "__enter__", "aclose", "close", "dispose")
_PLAIN = (str, bytes, int, float, tuple, list, dict, set, frozenset)
_SCALARS = (str, bytes, int, float, Decimal, UUID, Enum, PurePath, date, time, timedelta, tzinfo, type(None))


class GuardedState(dict[str, Any]):
    """What is not shown is only given by name, and noted."""

    def __init__(self, state: dict[str, Any], is_shown: Callable[[str, Any], bool]) -> None:
        super().__init__(item for item in state.items() if is_shown(*item))
        self._personal = {name: value for name, value in state.items() if name not in self.keys()}
        self.personal_read: str | None = None

    def __missing__(self, name: str) -> Any:
        value = self._personal[name]
        self.personal_read = name
        return value

    def __contains__(self, name: object) -> bool:
        return self.get(str(name), self) is not self

    def get(self, name: str, default: Any = None) -> Any:
        # Where the app can do without the value, it does: it might change what the client's own call needs.
        if name in self._personal and name not in self.keys():
            self.personal_read = name
        return super().get(name, default)


def litestar_anew(state: Mapping[str, Any]) -> dict[str, Any]:
    """Litestar keeps the parsed request in the state. Another call needs only what its router put there."""
    if (parsed := state.get(LITESTAR)) is None:
        return {}
    fresh = type(parsed)()
    with suppress(AttributeError):
        fresh.exception_handlers = parsed.exception_handlers
    return {LITESTAR: fresh}


def tenants_in(scope: Scope, lifespan: Lifespan) -> dict[str, str]:
    """The entries that stand for a tenant, each with its whole content as text. They go into the key."""
    state, found = scope.get("state") or {}, {}
    for name in sorted(TENANT_NAMES.intersection(state)):
        if not lifespan.holds(scope, name) and not _is_resource(state[name]):
            with suppress(TypeError, RecursionError):
                if len(parts := list(islice(_parts(state[name], set()), _MOST_PARTS))) < _MOST_PARTS:
                    found[name] = ascii(parts)
    return found


def _parts(value: Any, seen: set[int]) -> Iterator[object]:
    """The same in every process. Raises `TypeError` for an object that cannot be looked into."""
    if isinstance(value, _SCALARS):
        yield value
        return
    yield type(value).__qualname__
    if id(value) in seen or _is_resource(value):
        return
    if isinstance(value, set | frozenset):
        items = sorted(value)
    elif isinstance(value, list | tuple):
        items = list(value)
    else:
        items = [each for pair in _fields(value).items() for each in pair]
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
    found.pop("_sa_instance_state", None)  # SQLAlchemy's record of the session, which is not part of the row
    return dict(sorted(found.items()))


def words_of_the_key(scope: Scope, keyed: Headers, partition: str) -> set[str]:
    """What outer middleware may have taken from the key, such as a language from the path."""
    values = {name: value.decode("latin-1") for name, value in keyed}
    place = "/".join([values.get(b"host", ""), scope["path"], partition])
    return {partition, *values.values(), *re.split(r"[./:]", place)}


def describes_nobody(value: object, words_of_the_key: set[str]) -> bool:
    """Whether a value is empty, a guest, in the key, or a resource, as a pool is."""
    if value is None or isinstance(value, _PLAIN):
        return not value or (isinstance(value, str) and value in words_of_the_key)
    return _is_resource(value) or not is_authenticated(value)


def _is_resource(value: object) -> bool:
    return callable(value) or any(hasattr(type(value), name) for name in _OF_A_RESOURCE)
