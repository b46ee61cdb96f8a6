"""Classes of optional libraries. None is imported here: one that is not loaded has no values either."""

import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from datetime import timedelta
from typing import Any

from asyncguard._codec.contract import Shape, Unencodable, name_of, text_shape


def library_names(cls: type) -> list[str]:
    """Name a class and its bases as "package.Class", which holds when a library moves its modules."""
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


def _loaded(path: str) -> type | None:
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else None


def _url_shape(cls: type) -> Shape:
    def build(text: str) -> Any:
        url = cls(text)
        return url if str(url) == text else cls(text, preserve_empty_path=True)

    return text_shape(build)


def _offset_shape(cls: type) -> Shape:
    return Shape(lambda zone: (int(zone.utcoffset(None).total_seconds()),), cls, (int,), frozen=True)


def _scalar_shape(base: type, convert: Callable[[Any], Any] | None = None) -> Callable[[type], Shape]:
    """For a class whose values are made from one of the built-in type `base`."""
    plain = convert or base
    return lambda cls: Shape(lambda value: (plain(value),), cls, (base,), frozen=True)


_integer_shape = _scalar_shape(int)


def _decimal128_shape(cls: Any) -> Shape:
    return Shape(lambda number: (number.bid,), cls.from_bid, (bytes,), frozen=True)


def _binary_shape(cls: type) -> Shape:
    return Shape(lambda data: (bytes(data), data.subtype), cls, (bytes, int), frozen=True)


def _timestamp_shape(cls: type) -> Shape:
    return Shape(lambda stamp: (stamp.time, stamp.inc), cls, (int, int), frozen=True)


def _named_offset_shape(cls: type) -> Shape:
    return Shape(lambda zone: (zone.utcoffset(None), zone.tzname(None)), cls, (timedelta, str), frozen=True)


def _ticks_shape(cls: type) -> Shape:
    """NumPy's times are a count of some unit, such as 5 minutes."""
    numpy = sys.modules["numpy"]

    def build(ticks: int, unit: str, step: int) -> Any:
        return cls("NaT" if ticks == -(2**63) else ticks, (unit, step))

    def split(time: Any) -> tuple[Any, ...]:
        return int(time.astype("int64")), *numpy.datetime_data(time.dtype)

    return Shape(split, build, (int, str, int), frozen=True)


def _column_name_shape(cls: type) -> Shape:
    # The keys of `row._asdict()` look like text, but for a `Table` they are of these classes.
    return Shape(lambda name: (str.__str__(name), name.quote), cls, (str,), frozen=True)


# Tags are stored: never change one. They continue those of the standard types.
_VALUE_TYPES: dict[int, tuple[str, Callable[[type], Shape]]] = {
    64: ("pydantic_core.TzInfo", _offset_shape),
    65: ("pydantic_core.Url", _url_shape),
    66: ("pydantic_core.MultiHostUrl", _url_shape),
    67: ("pydantic.types.ByteSize", _integer_shape),
    68: ("asyncpg.pgproto.pgproto.UUID", text_shape),
    69: ("sqlalchemy.sql.elements.quoted_name", _column_name_shape),
    70: ("sqlalchemy.sql.elements._truncated_label", _column_name_shape),
    71: ("sqlalchemy.sql.elements._anonymous_label", _column_name_shape),
    72: ("bson.objectid.ObjectId", text_shape),
    73: ("bson.int64.Int64", _integer_shape),
    74: ("bson.decimal128.Decimal128", _decimal128_shape),
    75: ("bson.binary.Binary", _binary_shape),
    76: ("bson.timestamp.Timestamp", _timestamp_shape),
    77: ("bson.tz_util.FixedOffset", _named_offset_shape),
    78: ("markupsafe.Markup", _scalar_shape(str, str.__str__)),
    79: ("numpy.bool_", _scalar_shape(bool)),
    80: ("numpy.int8", _integer_shape),
    81: ("numpy.int16", _integer_shape),
    82: ("numpy.int32", _integer_shape),
    83: ("numpy.int64", _integer_shape),
    84: ("numpy.uint8", _integer_shape),
    85: ("numpy.uint16", _integer_shape),
    86: ("numpy.uint32", _integer_shape),
    87: ("numpy.uint64", _integer_shape),
    88: ("numpy.longlong", _integer_shape),
    89: ("numpy.ulonglong", _integer_shape),
    90: ("numpy.float16", _scalar_shape(float)),
    91: ("numpy.float32", _scalar_shape(float)),
    92: ("numpy.float64", _scalar_shape(float)),
    93: ("numpy.complex64", _scalar_shape(complex)),
    94: ("numpy.complex128", _scalar_shape(complex)),
    95: ("numpy.str_", _scalar_shape(str, str.__str__)),
    96: ("numpy.bytes_", _scalar_shape(bytes, bytes.__bytes__)),
    97: ("numpy.datetime64", _ticks_shape),
    98: ("numpy.timedelta64", _ticks_shape),
}

# Ordinary Python classes around one of the above or a string, which are stored as records are.
_WRAPPERS = {"pydantic._SecretBase", "pydantic._BaseUrl", "pydantic._BaseMultiHostUrl", "pydantic.NameEmail"}

_WHAT_TO_RETURN = {
    "sqlalchemy.Row": "row._asdict() for each row",
    "sqlalchemy.RowMapping": "dict(row) for each row",
    "asyncpg.Record": "dict(row) for each row",
    "sqlite3.Row": "dict(row) for each row",
    "starlette.Response": "the data or a response that does not stream, or use CacheMiddleware",
    "django.QuerySet": "list(rows.values())",
}


def what_to_return(cls: type) -> str:
    """The fix for a value of a class that cannot be stored."""
    fixes = (_WHAT_TO_RETURN[name] for name in library_names(cls) if name in _WHAT_TO_RETURN)
    return next(fixes, "plain data, a dataclass or a pydantic model, or give codec=SignedPickle(secret)")


def may_be_shared(cls: type) -> bool:
    """Not what its first user would use up, or what belongs to one query or request."""
    is_used_up = issubclass(cls, Iterator | AsyncIterator | Coroutine)
    return not is_used_up and _WHAT_TO_RETURN.keys().isdisjoint(library_names(cls))


def value_type(tag: int) -> type | None:
    return _loaded(_VALUE_TYPES[tag][0]) if tag in _VALUE_TYPES else None


def value_type_name(tag: int) -> str | None:
    return _VALUE_TYPES[tag][0].rpartition(".")[2] if tag in _VALUE_TYPES else None


def tagged_value_shape(cls: type) -> tuple[int, Shape] | None:
    for tag, (path, make_shape) in _VALUE_TYPES.items():
        if _loaded(path) is cls:
            return tag, make_shape(cls)
    return None


def is_wrapper(cls: type) -> bool:
    return not _WRAPPERS.isdisjoint(library_names(cls))


def is_pydantic_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields_set__") and "pydantic.BaseModel" in library_names(cls)


def generic_arguments(cls: type) -> tuple[Any, ...]:
    """The `User` of pydantic's `Page[User]`, which is a class and not an alias."""
    return tuple(getattr(cls, "__pydantic_generic_metadata__", {}).get("args", ()))


def refuse_orm_row(cls: type) -> None:
    if is_orm_mapped(cls):
        raise Unencodable(name_of(cls), "it is mapped by an ORM; copy its columns to a plain record")


def is_orm_mapped(cls: type) -> bool:
    mapped_by_sqlalchemy = any("_sa_class_manager" in vars(base) for base in cls.__mro__)
    return mapped_by_sqlalchemy or "django.Model" in library_names(cls)
