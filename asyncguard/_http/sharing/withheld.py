"""Values that tell when the app uses them: entries of the state and the scope, and the client's address."""

import operator
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(slots=True)
class Uses:
    """What one call of the app has done with the entries that were withheld from it."""

    is_clients_own: bool  # the call has the client's whole request, so its response may go to that client
    name: str | None = None  # such as "state:account"
    was_misled: bool = False  # it got something else than the real value


class Withheld:
    """Takes an entry's place, so that a use is seen even in a copy of the dict."""

    __slots__ = ("_name", "_read", "_uses")

    def __init__(self, name: str, read: Callable[[], Any], uses: Uses) -> None:
        self._name, self._read, self._uses = name, read, uses

    def _reveal(self, *, misleads: bool) -> Any:
        self._uses.name = self._name
        self._uses.was_misled |= misleads
        return self._read()

    def __getattribute__(self, name: str) -> Any:
        if name in ("_name", "_read", "_reveal", "_uses"):
            return object.__getattribute__(self, name)
        return getattr(self._reveal(misleads=True), name)  # `isinstance` comes here too


def _forwarding(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: operation(self._reveal(misleads=True), *args, **kwargs)


# Any other operation raises, and the client's own request then goes to the app.
for _each in (
    *(bool, format, hash, iter, len, repr, str),
    *(operator.call, operator.contains, operator.eq, operator.getitem, operator.ne),
):
    setattr(Withheld, f"__{_each.__name__}__", _forwarding(_each))


class Guarded(dict[str, Any]):
    """A copy of the state or the scope, with some entries withheld."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value._reveal(misleads=False) if type(value) is Withheld else value

    def get(self, name: str, default: Any = None) -> Any:
        value = super().get(name, default)
        if type(value) is not Withheld:
            return value
        # Where the app can do without the value, it does: it might change what the client's own call needs.
        real = value._reveal(misleads=not value._uses.is_clients_own)
        return real if value._uses.is_clients_own else default

    def setdefault(self, name: str, default: Any = None) -> Any:
        super().setdefault(name, default)
        return self[name]


def guarded(entries: dict[str, Any], place: str, names: Container[str], uses: Uses) -> dict[str, Any]:
    """Withholds those that `names` has as "place:key". A key need not be text: it may be an enum's member."""
    withheld = {
        key: Withheld(name, partial(entries.__getitem__, key), uses)
        for key in entries
        if (name := f"{place}:{key}") in names
    }
    return Guarded(entries | withheld) if withheld else entries


def shown(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if type(value) is not Withheld}


class Host(str):
    """The text of an address. Django and Quart copy it for every request, which is no use of it."""

    is_used = False

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith(("_", "is_used")):
            self.is_used = True
        return super().__getattribute__(name)


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(self: Host, *args: Any) -> Any:
        self.is_used = True
        return method(self, *args)

    return noted


# Not `len` or `repr`, which Sentry takes of it in Quart. A page that prints it is found by its text.
for _name in "add contains eq format ge getitem gt hash iter le lt ne str".split():  # noqa: SIM905
    setattr(Host, f"__{_name}__", _noting(getattr(str, f"__{_name}__")))
Host.__radd__ = _noting(lambda self, other: other + str(self))  # type: ignore[attr-defined]


class Address(tuple[Host, int]):
    """`scope["client"]`. Starlette and Litestar unpack it only for an app that asks for `request.client`."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        self[0].is_used = True
        return super().__iter__()
