"""The stored form of an entry: one MessagePack array that begins with the number of its format.

Format 2 is format 1 with a compressed payload. Only Redis holds it: an `Entry` is never compressed.
"""

import sys
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from asyncguard._tokens import TOKEN_LENGTH

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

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
_NOT_AN_ENTRY = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, IndexError, zstd.ZstdError)

_LARGE = 1 << 16
_COMPRESSED = 2
_LEAST_COMPRESSED = 1000
# Part of the format. A reader's own `max_size` would not do, as the writer's may be greater.
_MOST_COMPRESSED = 64 << 20
_LEVEL = 1  # 3 saves another 5% on large values, in half as much time again
_PAYLOAD = Entry.__struct_fields__.index("payload")


def _twin(format: int, payload: Any) -> Any:
    """A struct like `Entry`, with another type of payload."""
    fields: list[Any] = [
        (field.name, field.type) if field.required else (field.name, field.type, field.default)
        for field in msgspec.structs.fields(Entry)
    ]
    fields[_PAYLOAD] = "payload", payload
    return msgspec.defstruct("Twin", fields, array_like=True, tag=format, omit_defaults=True, gc=False)


_Compressed = _twin(_COMPRESSED, memoryview)
_unpack_compressed = msgspec.msgpack.Decoder(_Compressed).decode
_unpack_large = msgspec.msgpack.Decoder(_twin(1, memoryview | None)).decode


def pack_compressed(entry: Entry) -> bytes:
    """In format 2, if that saves an eighth. Less would not repay what each reader spends on it."""
    payload = entry.payload
    if payload is None or not _LEAST_COMPRESSED < len(payload) <= _MOST_COMPRESSED:
        return pack_entry(entry)
    frame = zstd.compress(payload, _LEVEL)
    if len(frame) > len(payload) * 7 // 8:
        return pack_entry(entry)
    compressed = _Compressed(*astuple(entry))
    compressed.payload = frame
    return pack_entry(compressed)


def unpacked(stored: bytes) -> Entry | None:
    """None for junk. A large one's payload is a view of `stored`: copying would take as long as decoding."""
    try:
        if stored[1] == _COMPRESSED:
            return _inflated(_unpack_compressed(stored))
        return unpack_entry(stored) if len(stored) < _LARGE else Entry(*astuple(_unpack_large(stored)))
    except _NOT_AN_ENTRY:
        return None


def _inflated(compressed: Any) -> Entry | None:
    size = zstd.get_frame_info(compressed.payload).decompressed_size
    if size is None or size > _MOST_COMPRESSED:
        return None
    decompressor = zstd.ZstdDecompressor()
    compressed.payload = decompressor.decompress(compressed.payload, size + 1)  # whatever the frame holds
    return Entry(*astuple(compressed)) if decompressor.eof else None
