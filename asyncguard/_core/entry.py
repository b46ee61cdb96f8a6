"""The stored form of an entry, format 1: one MessagePack array that begins with the number 1."""

from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from asyncguard._tokens import TOKEN_LENGTH

_SHARD_MARKS = "ABCDEFGHIJKLMNOPQRSTUVWXYZghijkl"  # which no token begins with
_SHARDS = {mark: shard for shard, mark in enumerate(_SHARD_MARKS)}


class Entry(msgspec.Struct, array_like=True, tag=1, frozen=True, omit_defaults=True, gc=False):
    """Times are seconds on Redis's clock, and `renew_at <= fresh_until <= ... <= kept_until`."""

    id: str  # random, and new for each load; at a fixed offset, where a script can read it
    version: str
    warm: bool
    stored_at: float
    renew_at: float  # from here one reader reloads
    fresh_until: float
    stale_until: float  # served while one reader reloads
    error_until: float  # served if the reload fails
    kept_until: float  # never served, but offered to the loader
    tags: tuple[str, ...]
    tokens: bytes  # what each of `tags` held before the load
    payload: bytes | None  # None is an absent row. A large one from the store is a memoryview
    # Items from here on are left out where they can be.
    ends_at: float = 0  # if not 0, neither it nor anything built on it is served later, as after `settle`
    variant: str | None = None  # see variants.py
    # There is no room for another: an array of 16 has a longer header, which would move the id.

    @property
    def shard(self) -> int | None:
        """Of its broad tags, where the store splits those. Release 0.1 names none."""
        return _SHARDS.get(self.id[:1])

    def expired(self, now: float) -> "Entry":
        """The same, good only for hiding errors."""
        ended = min(self.fresh_until, now)
        return replace(self, warm=False, renew_at=ended, fresh_until=ended, stale_until=ended)

    def fresh_for(self, until: float) -> "Entry":
        return replace(
            self,
            renew_at=until,
            fresh_until=until,
            stale_until=max(self.stale_until, until),
            error_until=max(self.error_until, until),
        )


def id_naming(shard: int, token: str) -> str:
    """An entry's id, made of a new token."""
    return _SHARD_MARKS[shard] + token[1:]


ID_BYTES = slice(3, 3 + TOKEN_LENGTH)

pack_entry = msgspec.msgpack.Encoder().encode
unpack_entry = msgspec.msgpack.Decoder(Entry).decode
NOT_AN_ENTRY = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_LARGE = 1 << 16


def _field_of_twin(field: msgspec.structs.FieldInfo) -> tuple[str, Any] | tuple[str, Any, Any]:
    annotation = memoryview | None if field.name == "payload" else field.type
    return (field.name, annotation) if field.required else (field.name, annotation, field.default)


_TWIN = msgspec.defstruct("Twin", map(_field_of_twin, msgspec.structs.fields(Entry)), array_like=True, tag=1)
_unpack_twin = msgspec.msgpack.Decoder(_TWIN).decode


def unpacked(stored: bytes) -> Entry | None:
    """None for junk. A large one's payload is a view of `stored`: copying would take as long as decoding."""
    try:
        return unpack_entry(stored) if len(stored) < _LARGE else Entry(*astuple(_unpack_twin(stored)))
    except NOT_AN_ENTRY:
        return None
