"""Takes the values out of many stored entries without unpacking the entries.

Entries with the same version, tags and tokens differ only in their mark, their times and their payload,
and the first two have a fixed width. So a hit can be told by its bytes. Whatever is not plainly a hit is
left to the read path.
"""

import struct
from collections.abc import Callable
from typing import Any

from msgspec.msgpack import encode

from asyncguard._pure.codec import Undecodable
from asyncguard._pure.entry import MARK, Entry, pack_entry
from asyncguard._pure.tokens import TOKEN_LENGTH

_HEAD = pack_entry(Entry("m" * TOKEN_LENGTH, "", False, 0, 0, 0, 0, 0, 0, (), b"", None))[: MARK.start]
_FLOAT = 9  # with its type byte
_NIL = 0xC0
_BYTES_HEADER = {0xC4: 2, 0xC5: 3, 0xC6: 5}  # its length, by its first byte


def skim(
    keys: list[str],
    stored: list[bytes | None],
    version: str,
    tags: tuple[str, ...],
    tokens: bytes,
    now: float,
    decode: Callable[[bytes, str], Any],
) -> tuple[list[Any], dict[int, bool]]:
    """Give a value for each key, and for each offset that is no hit, whether nothing is stored there."""
    our_head, our_version, our_tags = _HEAD, encode(version), encode(tags) + encode(tokens)
    # After the version: `warm`, `stored_at`, `renew_at` and four more times.
    layout = struct.Struct(
        f">{MARK.start}s{TOKEN_LENGTH}x{len(our_version)}s{1 + _FLOAT + 1}xd{4 * _FLOAT}x{len(our_tags)}sB"
    )
    fields = layout.unpack_from
    starts = {kind: layout.size - 1 + length for kind, length in _BYTES_HEADER.items()}
    values: list[Any] = []
    misses = {}
    for key, entry in zip(keys, stored, strict=True):
        if entry is not None:
            try:
                head, its_version, renew_at, its_tags, kind = fields(entry)
                if (
                    its_tags == our_tags
                    and now < renew_at
                    and its_version == our_version
                    and head == our_head
                ):
                    values.append(None if kind == _NIL else decode(entry[starts[kind] :], key))
                    continue
            except (struct.error, KeyError, Undecodable):
                pass
        misses[len(values)] = entry is None
        values.append(None)
    return values, misses
