"""The built-in codec: MessagePack, plus two extension types for whatever it lacks.

ONE holds `[tag, *parts]`, a single value taken apart by its shape. MANY holds `[tag, *columns]`, a list
whose items share a type, so that decoding calls back into Python once a list and not once an item.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from itertools import chain
from types import NoneType
from typing import Any

from msgspec.msgpack import Decoder, Encoder, Ext

from asyncguard._codec.contract import Codec, Shape, Undecodable, Unencodable, name_of
from asyncguard._codec.learning import find_shape
from asyncguard._codec.table import TABLE, Tag

ONE = 1
MANY = 2
MAX_DEPTH = 100

NATIVE = frozenset({NoneType, bool, int, float, str, bytes})
_pack = Encoder().encode


class _Lowering:
    """Rewrites a value into one that msgspec packs without changing a type."""

    def __init__(self, unchecked: frozenset[type]) -> None:
        self.unchecked = unchecked

    def lower(self, value: Any, depth: int) -> Any:
        cls = type(value)
        unchecked = self.unchecked
        if cls in unchecked:
            return value
        if depth >= MAX_DEPTH:
            raise Unencodable(name_of(cls), f"it is in a cycle, or nested more than {MAX_DEPTH} deep")
        if cls is list:
            return self._lower_list(value, depth + 1)
        if cls is dict:
            # Inline, since a call for each dict slows down a list of rows.
            for key in value:
                if type(key) not in unchecked and not _is_native(key):
                    break
            else:
                lowered = value
                for key, item in value.items():
                    if type(item) not in unchecked:
                        lowered = value.copy() if lowered is value else lowered
                        lowered[key] = self.lower(item, depth + 1)
                return lowered
        return self._lower_object(value, cls, depth + 1)

    def _lower_object(self, value: Any, cls: type, depth: int) -> Any:
        """Take apart what MessagePack lacks: a record, a huge integer, a dict with tuples for keys."""
        if (cls in NATIVE and _is_native(value)) or (cls is datetime and _is_timestamp(value)):
            return value
        tag, shape = TABLE.add(cls)
        parts = []
        for part in shape.split(value):
            parts.append(part if type(part) in self.unchecked else self.lower(part, depth))
        return Ext(ONE, _pack([tag, *parts]))

    def _lower_list(self, items: list[Any], depth: int) -> Any:
        classes = set(map(type, items))
        if classes <= self.unchecked:
            return items
        cls = classes.pop()
        if not classes and (lowered := self._lower_alike(items, cls, depth)) is not None:
            return lowered
        return [self.lower(item, depth) for item in items]

    def _lower_alike(self, items: list[Any], cls: type, depth: int) -> Any:
        """For items of one class. None if each has to be lowered by itself."""
        if cls is dict:
            return items if depth < MAX_DEPTH and _are_flat(items, self.unchecked) else None
        if cls is datetime and all(map(_is_timestamp, items)):
            return items
        if len(items) > 1 and cls not in NATIVE and cls is not list:
            tag, shape = TABLE.add(cls)
            if columns := shape.columns(items):
                return Ext(MANY, _pack([tag, *[self.lower(column, depth) for column in columns]]))
        return None


def _are_flat(rows: list[dict[Any, Any]], scalars: frozenset[type]) -> bool:
    """Whether they hold only these types. It calls into Python for no row."""
    return scalars.issuperset(map(type, chain.from_iterable(chain(map(dict.values, rows), rows))))


def _is_native(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**64
    if type(value) is str:
        try:
            value.encode()
        except UnicodeEncodeError:
            return False
    return type(value) in NATIVE


def _is_timestamp(value: datetime) -> bool:
    # msgspec goes through a float, which loses microseconds far from the epoch.
    return value.tzinfo is UTC and not value.fold and 1970 <= value.year < 2100


_lower = _Lowering(NATIVE).lower
_lower_checking_scalars = _Lowering(NATIVE - {int, str}).lower


def decoder(shapes: dict[Tag, Shape], find: Callable[[Tag], Shape]) -> Callable[[bytes], Any]:
    """`find` gives the shape of a tag that is not in `shapes`."""

    def decode_extension(code: int, data: memoryview) -> Any:
        tag, *parts = unpack_list(data)
        shape = shapes.get(tag) or find(tag)
        if code == ONE:
            for position, expected in enumerate(shape.part_types):
                if type(parts[position]) is not expected:
                    raise Undecodable("a part has the wrong type")
            return shape.build(*parts)
        if code != MANY or set(map(type, parts)) != {list} or len(set(map(len, parts))) != 1:
            raise Undecodable("an extension is unknown or malformed")
        for position, expected in enumerate(shape.part_types):
            if set(map(type, parts[position])) != {expected}:
                raise Undecodable("a column has the wrong type")
        return list(map(shape.build, *parts))

    unpack_list = Decoder(list, ext_hook=decode_extension).decode
    return Decoder(ext_hook=decode_extension).decode


_unpack = decoder(TABLE.by_tag, find_shape)


class BuiltIn:
    def encode(self, value: Any, key: str) -> bytes:
        try:
            try:
                return _pack(_lower(value, 0))
            except (OverflowError, UnicodeEncodeError):
                # Huge integers and lone surrogates are too rare to look for on the first try.
                return _pack(_lower_checking_scalars(value, 0))
        except Unencodable:
            raise
        except Exception as error:
            raise Unencodable(name_of(type(value)), f"reading it raised {type(error).__name__}") from None

    def decode(self, payload: bytes, key: str) -> Any:
        try:
            return _unpack(payload)
        except Undecodable:
            raise
        except Exception as error:
            # The error's own message may quote the payload.
            raise Undecodable(f"the payload is malformed ({type(error).__name__})") from None


BUILT_IN: Codec = BuiltIn()


def encode_flat_rows(values: list[Any]) -> list[bytes] | None:
    """As `BUILT_IN.encode` for each, with no call into Python for any. Only for dicts of scalars."""
    if set(map(type, values)) != {dict}:
        return None
    try:
        return list(map(_pack, values)) if _are_flat(values, NATIVE) else None
    except Exception:  # such as for a huge integer
        return None
