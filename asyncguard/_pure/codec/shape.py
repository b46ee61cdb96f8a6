"""The one description of a type that encoding, decoding and copying all work from."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Shape(NamedTuple):
    """How to take a value apart: `build(*split(value))` equals `value`, in value and in type."""

    split: Callable[[Any], Sequence[Any]]
    build: Callable[..., Any]
    # The exact type of each part, where `build` cannot be trusted with junk:
    # bytearray(2**40) and tuple(an_ipv6_network) would both exhaust memory.
    part_types: tuple[type, ...] = ()
    # Whether a value is safe to share between callers, provided that its parts are.
    frozen: bool = False

    def columns(self, values: list[Any]) -> list[list[Any]]:
        """Split many values into one list per part, so that `map(build, *columns)` restores them."""
        return list(map(list, zip(*map(self.split, values), strict=True)))


def text_shape(build: Callable[[str], Any]) -> Shape:
    return Shape(lambda value: (str(value),), build, (str,), frozen=True)
