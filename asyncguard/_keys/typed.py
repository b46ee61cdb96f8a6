"""A value as text that shows its type, so that 1, "1", True and 1.0 all differ.

The text reads like Python. Its punctuation is escaped in every string and name inside it,
so two values have the same text only if they have the same types and contents.
A record's contents are hashed, since a user or a set of credentials may hold a secret.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from datetime import datetime, time, timedelta
from enum import Enum, Flag
from functools import lru_cache
from inspect import isabstract
from types import MappingProxyType, NoneType
from typing import Any, NamedTuple

from asyncguard._codec.instances import slots_of
from asyncguard._codec.libraries import library_names
from asyncguard._codec.records import field_names
from asyncguard._keys.escaping import MAX_TEXT_LENGTH, digest, escape_text
from asyncguard._keys.names import class_name, unique_class_name

MAX_DEPTH = 32
MAX_VALUES = 100_000

_UNSET = object()
_LITERALS = frozenset({NoneType, bool, int, float, str})
# Their brackets or quotes show their type.
_SELF_DESCRIBING = frozenset({list, tuple, bytes})
_BUILTINS = (str, int, float, bytes, bytearray, tuple, list, dict, set, frozenset, deque, MappingProxyType)
# Their modules are left out, as the standard library moves classes between versions.
_STANDARD_NAMES: dict[type, str] = {cls: cls.__name__ for cls in (*_BUILTINS, OrderedDict)}


class UnstableValueError(TypeError):
    """A value has nothing that another process would recognise it by."""

    def __init__(self, value_type: type) -> None:
        super().__init__(
            f"A value of type {value_type.__qualname__} has no stable text for a key. Use its id or name."
        )
        self.value_type = value_type


class Scalar(NamedTuple):
    """A type whose whole value is a short text."""

    label: str
    text: Callable[[Any], str]


@lru_cache(maxsize=2048)
def uuid_text(number: int) -> str:
    """`str(UUID(int=number))`, which by itself would take most of the time of a memory hit."""
    digits = number.to_bytes(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def _moment_text(moment: datetime | time) -> str:
    # Two zones can share an offset today and differ tomorrow, so the zone's name counts.
    zone = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)
    return moment.isoformat() + (f"@{zone}" if zone else "") + ("@fold" if moment.fold else "")


def _duration_text(duration: timedelta) -> str:
    return f"{duration.days}d{duration.seconds}.{duration.microseconds:06}s"


def _url_text(url: object) -> str:
    text = str(url)
    return digest(text) if "@" in text else text  # it may hold a password


# Having a `__str__` is not enough to be listed: that of a row or a user seldom tells two apart.
_TEXT_OF: dict[str, Callable[[Any], str]] = {
    "uuid.UUID": lambda value: uuid_text(value.int),
    "datetime.datetime": _moment_text,
    "datetime.time": _moment_text,
    "datetime.date": lambda value: value.isoformat(),
    "datetime.timedelta": _duration_text,
    "datetime.timezone": str,
    "zoneinfo.ZoneInfo": lambda value: value.key,
    "decimal.Decimal": lambda value: str(value).upper(),  # the context chooses the exponent's case
    "fractions.Fraction": str,
    "builtins.complex": str,
    "builtins.range": lambda value: f"{value.start}_{value.stop}_{value.step}",
    "pathlib.PurePath": str,
    **{f"ipaddress.IPv{v}{kind}": str for v in "46" for kind in ("Address", "Interface", "Network")},
    "numpy.integer": str,
    "pydantic.AnyUrl": _url_text,
    "pydantic_core.Url": _url_text,
    "pydantic_core.MultiHostUrl": _url_text,
    "starlette.URL": _url_text,
    "yarl.URL": _url_text,
    "httpx.URL": _url_text,
    "bson.ObjectId": str,
    "ulid.ULID": str,
}


@lru_cache(maxsize=1024)
def scalar_of(cls: type) -> Scalar | None:
    for name in library_names(cls):
        if name in _TEXT_OF:
            return Scalar(name.partition(".")[2], _TEXT_OF[name])
    return None


def typed_text(value: object) -> str:
    if type(value) is str:
        return f"'{escape_text(value)}'"
    if type(value) in _LITERALS:
        return repr(value)
    return _Walk().text(value, 0)


def is_unstable(hint: object) -> bool:
    """Whether it is a class of which neither an instance, nor one of a known subclass, has a text."""
    if not isinstance(hint, type) or hint in (Any, object):
        return False
    cls: type = hint
    if isabstract(cls) or getattr(cls, "_is_protocol", False):
        return False
    has_text = scalar_of(cls) or field_names(cls) is not None or issubclass(cls, (*_BUILTINS, NoneType, type))
    return not has_text and all(map(is_unstable, cls.__subclasses__()))


def enum_suffix(member: Enum) -> str:
    # The name of a combination of flags depends on the version of Python, and the members that
    # `_missing_` makes up may all have one name.
    if isinstance(member, Flag) or type(member)._member_map_.get(member._name_) is not member:
        return f"({typed_text(member._value_)})"
    return f".{member._name_}"


class _Walk:
    """One pass over one argument, within the limits."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def text(self, value: Any, depth: int) -> str:
        cls: type = type(value)
        self._values += 1
        if cls is not int and isinstance(value, (str, bytes, bytearray)):
            self._characters += len(value) if isinstance(value, str) else 2 * len(value)
        if depth > MAX_DEPTH or self._values > MAX_VALUES or self._characters > MAX_TEXT_LENGTH:
            raise self._too_much(depth)
        if cls in _LITERALS:
            return typed_text(value)
        if cls in _SELF_DESCRIBING:
            return self._contents(value, depth)
        if isinstance(value, Enum):
            return class_name(cls) + escape_text(enum_suffix(value))
        if isinstance(value, type):
            return f"type({unique_class_name(value)})"
        if scalar := scalar_of(cls):
            return f"{scalar.label}({escape_text(scalar.text(value))})"
        return self._instance(value, cls, depth)

    def _instance(self, value: Any, cls: type, depth: int) -> str:
        """A record, a container or a subclass of a built-in type, as `Name(contents,attribute=...)`."""
        attributes = _record_attributes(cls)
        parts = [self._contents(value, depth)] if isinstance(value, _BUILTINS) else []
        if attributes is None and not parts:
            raise UnstableValueError(cls)
        for name, item in sorted(_state_of(value, attributes or ()).items()):
            parts.append(f"{name if name.isalnum() else escape_text(name)}={self.text(item, depth + 1)}")
        contents = ",".join(parts) if attributes is None else "%v" + digest(",".join(parts))
        return f"{_STANDARD_NAMES.get(cls) or class_name(cls)}({contents})"

    def _contents(self, value: Any, depth: int) -> str:
        if isinstance(value, tuple):
            return f"({','.join(self._each(value, depth))})"
        if isinstance(value, list | deque):
            items = self._each(value, depth)
        elif isinstance(value, set | frozenset):
            items = sorted(self._each(value, depth))
        elif isinstance(value, OrderedDict):
            items = self._pairs(value.items(), depth)
        elif isinstance(value, dict):
            # Not `value.items()`: that of a multi-dict hides all but one value of each name.
            items = sorted(self._pairs(dict.items(value), depth))
        elif isinstance(value, MappingProxyType):
            items = sorted(self._pairs(value.items(), depth))
        elif isinstance(value, bytes | bytearray):
            return f"b'{value.hex()}'"
        else:
            return typed_text(plain(value))
        return f"[{','.join(items)}]"

    def _each(self, items: Iterable[Any], depth: int) -> list[str]:
        return [self.text(item, depth + 1) for item in items]

    def _pairs(self, pairs: Iterable[Any], depth: int) -> list[str]:
        return [":".join(self._each(pair, depth)) for pair in pairs]

    def _too_much(self, depth: int) -> ValueError:
        if depth > MAX_DEPTH:
            problem = f"contains itself, or is nested more than {MAX_DEPTH} deep"
        elif self._values > MAX_VALUES:
            problem = f"holds more than {MAX_VALUES:,} values"
        else:
            problem = f"holds more than {MAX_TEXT_LENGTH:,} characters"
        return ValueError(f"The value {problem}, which is too much for a key. Use an id or a hash of it.")


@lru_cache(maxsize=1024)
def _record_attributes(cls: type) -> tuple[str, ...] | None:
    """A record's fields and other slots, or None if the class is not a record."""
    fields = field_names(cls)
    if fields is None:
        return None
    # Besides its fields, attrs keeps only cached results in slots.
    slots = [name for name, slot in slots_of(cls).items() if "__attrs_attrs__" not in vars(slot.__objclass__)]
    return tuple({*fields, *slots} - {"__pydantic_fields_set__"})


def attributes_of(value: object) -> dict[str, Any]:
    """Those that its text holds."""
    cls: type = type(value)
    return _state_of(value, _record_attributes(cls) or ())


def _state_of(value: object, attributes: tuple[str, ...]) -> dict[str, Any]:
    """Everything that can tell two instances apart, including what `__post_init__` or a subclass set."""
    state = {}
    stored = getattr(value, "__dict__", {})
    for name in attributes:
        # `getattr` would make pydantic warn about a deprecated field on every call.
        item = stored[name] if name in stored else getattr(value, name, _UNSET)
        if item is not _UNSET and (item is not None or not name.startswith("__pydantic_")):
            state[name] = item
    for name, item in stored.items():
        if name not in state and not _is_bookkeeping(type(value), name):
            state[name] = item
    return state


def _is_bookkeeping(cls: type, name: str) -> bool:
    # A descriptor's entry, such as a `cached_property`, appears on first use and would change the key.
    return name.startswith(("__", "_sa_", "_attrs_")) or hasattr(getattr(cls, name, None), "__get__")


def plain(value: str | int | float) -> str | int | float:
    """The built-in value under a subclass, whatever `__str__` the subclass has."""
    if isinstance(value, str):
        return str.__str__(value)
    return int.__int__(value) if isinstance(value, int) else float.__float__(value)
