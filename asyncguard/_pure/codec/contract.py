"""What a codec offers, and the two errors that it may raise."""

from typing import Any, Protocol


class Unencodable(Exception):
    """A value cannot be stored. The message names a type and never a value, so it is safe to log."""

    def __init__(self, type_name: str, reason: str = "it is not a supported type") -> None:
        super().__init__(type_name, reason)
        self.type_name = type_name

    def __str__(self) -> str:
        return "cannot encode {}: {}".format(*self.args)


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
