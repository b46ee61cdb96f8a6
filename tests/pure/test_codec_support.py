"""Records, strategies and a strict comparison for the codec's tests."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from asyncguard._codec import BUILT_IN

T = TypeVar("T")
PARIS = ZoneInfo("Europe/Paris")
quick = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


class Role(enum.Enum):
    ADMIN = "admin"
    GUEST = "guest"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclass
class Item:
    id: int
    data: Any = None


@dataclass(frozen=True, slots=True)
class Point:
    y: Any
    x: Any = 0


@dataclass
class Box(Generic[T]):
    content: T


@dataclass(frozen=True)
class Sealed:
    content: Any


@dataclass(slots=True)
class Unfinished:
    id: int
    later: int = field(init=False, repr=False, compare=False)


@attrs.define
class Order:
    id: int
    _lines: list = attrs.Factory(list)


class Pair(NamedTuple):
    left: Any
    right: Any


class Event(msgspec.Struct):
    name: str
    data: Any = msgspec.UNSET


class Keyed(msgspec.Struct, kw_only=True, frozen=True, gc=False):
    name: str


class User(pydantic.BaseModel):
    id: UUID
    balance: Decimal = Decimal(0)
    role: Role = Role.GUEST
    seen: datetime | None = None


class Open(pydantic.BaseModel, extra="allow"):
    id: int = 0
    _notes: list = pydantic.PrivateAttr(default_factory=list)


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Account(pydantic.BaseModel):
    password: pydantic.SecretStr
    home: pydantic.HttpUrl
    database: pydantic.PostgresDsn
    quota: pydantic.ByteSize


class Numbers(pydantic.RootModel[list[int]]):
    pass


Empty = namedtuple("Empty", "")

STANDARD_VALUES = [
    {"a": [None, True, 1, -1, 1.5, "é", b"x"], 2: 2**64 - 1},
    (1, "a"),
    {1},
    frozenset({1}),
    deque([1], maxlen=3),
    {(1, 2): 3},
    OrderedDict(b=1, a=2),
    Counter("aab"),
    defaultdict(list, a=[1]),
    bytearray(b"x"),
    -(2**70),
    "\ud800",
    1 + 2j,
    Decimal("1.10"),
    UUID(int=1),
    date(2024, 2, 29),
    time(1, 2, 3, 4),
    datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=PARIS),
    datetime(2024, 1, 2, 3, 4, 5, 6, tzinfo=UTC),
    timedelta(-1, 2, 3),
    timezone(timedelta(hours=2), "X"),
    ip_address("10.0.0.1"),
    ip_address("fe80::1%eth0"),
    ip_network("10.0.0.0/8"),
    ip_network("::/0"),
    ip_interface("10.0.0.1/8"),
    ip_interface("::1/64"),
    PurePosixPath("a/b"),
    PureWindowsPath("C:/a"),
    PosixPath("/a"),
    msgspec.UNSET,
    [Decimal(1), Decimal(2)],
]

RECORDS = [
    Role.ADMIN,
    Access.READ | Access.WRITE,
    Item(1, [Item(2)]),
    Point(1, 2),
    Box[int](1),
    Sealed([1]),
    Unfinished(1),
    Order(1, [2]),
    Pair(1, [2]),
    Empty(),
    Event("a"),
    Keyed(name="a"),
    User(id=UUID(int=1), role="admin", seen="2024-01-02T03:04:05+02:00"),
    Open(other=[1]),
    Page[int](items=[1]),
    Numbers([1]),
    Account(password="hunter2", home="https://a.example/b", database="postgres://a:1,b:2/c", quota="1KiB"),
]

zones = st.sampled_from([None, UTC, PARIS, timezone(timedelta(microseconds=-1))])
scalars = st.one_of(
    st.none() | st.booleans() | st.integers() | st.integers(-(2**65), 2**65) | st.floats() | st.binary(),
    st.text(st.characters(), max_size=5) | st.just("\udfff\ud800"),
    st.decimals(allow_nan=False) | st.uuids() | st.dates() | st.timedeltas() | st.sampled_from(Role),
    st.datetimes(timezones=zones) | st.times(timezones=zones),
)
hashables = scalars | st.tuples(scalars, scalars) | st.builds(Point, scalars)
values = st.recursive(
    hashables | st.sets(hashables, max_size=3) | st.builds(bytearray, st.binary()),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(hashables, inner, max_size=3),
        st.lists(st.fixed_dictionaries({"a": inner}, optional={"b": inner}), max_size=4),
        st.lists(st.builds(Item, st.integers(), inner), max_size=4),
        st.builds(Pair, inner, inner) | st.builds(Sealed, inner) | st.builds(Event, st.just("e"), inner),
    ),
    max_leaves=12,
)


def round_trip(value):
    return BUILT_IN.decode(BUILT_IN.encode(value, "key"), "key")


def children(value):
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, pydantic.BaseModel):
        return list(value.__getstate__().values())
    return [getattr(value, name, None) for name in getattr(type(value), "__match_args__", ())]


def exactly(value):
    """What `==` overlooks: types at every depth, NaN, the sign of zero, zones, folds and exponents."""
    inner = children(value)
    return type(value), [exactly(child) for child in inner] if inner else repr(value)


@pytest.mark.parametrize(
    ("one", "other"), [([1], [True]), ({0.0}, {-0.0}), (Item(1, b""), Item(1, bytearray()))]
)
def test_exactly_tells_equal_values_apart(one, other):
    assert one == other
    assert exactly(one) != exactly(other)
