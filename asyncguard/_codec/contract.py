"""What a codec offers, the errors that it may raise, and how the built-in one describes a type."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol


class Unencodable(Exception):
    """A value cannot be stored. The message names a type and never a value, so it is safe to log."""

    def __init__(self, type_name: str, reason: str) -> None:
        super().__init__(type_name, reason)
        self.type_name = type_name

    def __str__(self) -> str:
        return "cannot encode {}: {}".format(*self.args)


class Unsupported(Unencodable):
    """It has no stored form, but callers in one process may share it, as they would a client."""


class Undecodable(Exception):
    """A payload cannot be read by this process, which makes it a miss."""


class Codec(Protocol):
    def encode(self, value: Any, key: str) -> bytes:
        """Return the payload for the entry under `key`. Raises only `Unencodable`."""

    def decode(self, payload: bytes, key: str) -> Any:
        """Return a new copy of the value. Raises only `Undecodable`, whatever the bytes."""


def name_of(cls: type) -> str:
    # A spawned worker imports its parent's script under this other name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"


class Shape(NamedTuple):
    """How to take a value apart: `build(*split(value))` equals `value`, in value and in type."""

    split: Callable[[Any], Sequence[Any]]
    build: Callable[..., Any]
    # The exact type of each part, where `build` cannot be trusted with junk:
    # bytearray(2**40) and tuple(an_ipv6_network) would both exhaust memory.
    part_types: tuple[type, ...] = ()
    # Whether a value is safe to share between callers, provided that its parts are.
    frozen: bool = False
    # What the parts of a record are called, for a person who looks at one.
    part_names: tuple[str, ...] = ()

    def columns(self, values: list[Any]) -> list[list[Any]]:
        """Split many values into one list per part, so that `map(build, *columns)` restores them."""
        return list(map(list, zip(*map(self.split, values), strict=True)))


def text_shape(build: Callable[[str], Any]) -> Shape:
    return Shape(lambda value: (str(value),), build, (str,), frozen=True)
