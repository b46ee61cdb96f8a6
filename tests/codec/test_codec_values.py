import enum
import io
import pickle
import random
import tracemalloc
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from importlib.resources import files
from ipaddress import ip_network
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given
from msgspec.msgpack import Ext, encode

from asyncguard._codec import BUILT_IN, SignedPickle, Undecodable, Unencodable
from tests.pure.test_codec_support import (
    RECORDS,
    STANDARD_VALUES,
    Item,
    Open,
    User,
    exactly,
    quick,
    round_trip,
    values,
)

SECRET = "0123456789abcdef"


@pytest.mark.parametrize("value", STANDARD_VALUES + RECORDS, ids=lambda value: type(value).__name__)
def test_a_hit_equals_a_miss_alone_and_in_lists(value):
    for holder in (value, [value] * 3, [value, None], {"a": value}):
        hit = round_trip(holder)
        assert hit == holder
        assert exactly(hit) == exactly(holder)


@quick
@given(values)
def test_any_value_keeps_its_exact_types(value):
    assert exactly(round_trip(value)) == exactly(value)


@pytest.mark.parametrize("year", [1, 1969, 1970, 2099, 2100, 9999])
def test_utc_datetimes_keep_their_microseconds(year):
    moment = datetime(year, 12, 31, 23, 59, 59, 999_999, UTC)
    assert exactly(round_trip([moment, moment])) == exactly([moment, moment])


def test_no_initialiser_validator_or_converter_runs_again():
    @dataclass
    class Data:
        n: int

        def __post_init__(self):
            self.n += 1
            self.derived = [self.n]

    class Struct(msgspec.Struct, dict=True):
        n: int
        __post_init__ = Data.__post_init__

    @attrs.define
    class Attrs:
        n: int = attrs.field(converter=lambda n: n + 1)

    class Model(pydantic.BaseModel, validate_assignment=True):
        n: int
        increment = pydantic.field_validator("n")(lambda n: n + 1)

    hits = round_trip([Data(1), Struct(1), Attrs(1), Model(n=1)])
    assert [hit.n for hit in hits] == [2, 2, 2, 2]
    assert hits[0].derived == hits[1].derived == [2]


def test_models_keep_what_was_set_and_share_none_of_it():
    first, second = round_trip([User(id="0" * 32), User(id="0" * 32)])
    first.balance = 1
    assert (first.model_fields_set, second.model_fields_set) == ({"id", "balance"}, {"id"})

    model = Open(other=1)
    model._notes.append("note")
    hit = round_trip(model)
    assert (hit._notes, hit.model_dump(exclude_unset=True)) == (["note"], {"other": 1})


def test_a_cached_hash_is_not_stored():
    @attrs.frozen(cache_hash=True)
    class Attrs:
        name: str

    class Struct(msgspec.Struct, frozen=True, cache_hash=True, kw_only=True):
        name: str

    for record in (Attrs("a"), Struct(name="a")):
        before = BUILT_IN.encode(record, "")
        assert hash(record) == hash(round_trip(record))
        assert BUILT_IN.encode(record, "") == before


@dataclass
class Failure(Exception):
    code: int


def subclass_of(base):
    return type("Custom", (base,), {})


@pytest.mark.parametrize(
    ("value", "type_name"),
    [
        (subclass_of(dict)(a="private"), "Custom"),
        (subclass_of(list)(["private"]), "Custom"),
        ({subclass_of(frozenset)(): "private"}, "Custom"),
        ([subclass_of(tuple)(), None], "Custom"),
        (datetime(2024, 1, 1, tzinfo=subclass_of(tzinfo)()), "Custom"),
        (defaultdict(lambda: "private"), "defaultdict"),
        (Item(1, [object(), object()]), "object"),
        (memoryview(b"private"), "memoryview"),
        (Ext(1, b"private"), "Ext"),
        (Failure(1), "Failure"),
        (ZoneInfo.from_file(io.BytesIO(files("tzdata.zoneinfo").joinpath("UTC").read_bytes())), "ZoneInfo"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_other_types_are_refused_by_name(value, type_name):
    with pytest.raises(Unencodable, match=type_name) as caught:
        BUILT_IN.encode(value, "")
    assert caught.value.type_name.endswith(type_name)
    assert "private" not in str(caught.value)


def test_enum_members_need_no_encodable_value():
    class Marker(enum.Enum):
        ONLY = object()

    assert round_trip(Marker.ONLY) is Marker.ONLY


def test_cycles_are_refused():
    items, parent = [], Item(0)
    items += [items, items]
    parent.data = [Item(1, parent), Item(2, parent)]
    for value in (items, parent):
        with pytest.raises(Unencodable, match="cycle"):
            BUILT_IN.encode(value, "")


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: Item(0, inner)])
def test_nesting_stops_at_100(wrap):
    value = 0
    for _ in range(100):
        value = wrap(value)
    assert round_trip(value) == value
    with pytest.raises(Unencodable, match="100 deep"):
        BUILT_IN.encode(wrap(value), "")


def extension(code, *items):
    return encode(Ext(code, encode(items)))


EVERY_ADDRESS = msgspec.Raw(BUILT_IN.encode(ip_network("::/0"), ""))
JUNK = {
    "empty": b"",
    "trailing bytes": b"\x01\x01",
    "pickle": pickle.dumps(Item(1)),
    "deep": b"\x91" * 100_000,
    "huge array": b"\xdd\xff\xff\xff\xff",
    "nested large arrays": b"\xdd\x00\x01\x00\x00" * 500 + bytes(65_536),
    "unknown extension": extension(9, 1, []),
    "unknown tag": extension(1, 999),
    "unknown record": extension(1, b"12345678"),
    "huge bytearray": extension(1, 9, 2**33),
    "huge bytearrays": extension(2, 9, [2**33]),
    "endless tuple": extension(1, 1, EVERY_ADDRESS),
    "endless column": extension(2, 18, EVERY_ADDRESS),
    "uneven columns": extension(2, 18, [1, 2], [1], [1]),
    "zone outside the database": extension(1, 20, "../UTC"),
}


@pytest.mark.parametrize("name", JUNK)
def test_junk_is_undecodable_in_little_memory(name):
    tracemalloc.start()
    try:
        with pytest.raises(Undecodable):
            BUILT_IN.decode(JUNK[name], "")
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_damaged_payloads_raise_only_undecodable():
    rng = random.Random(0)
    payloads = [
        BUILT_IN.encode(item, "") for value in STANDARD_VALUES + RECORDS for item in (value, [value] * 2)
    ]
    refused = 0
    for _ in range(5000):
        payload = bytearray(rng.choice(payloads))
        for _ in range(rng.randint(1, 3)):
            payload[rng.randrange(len(payload))] = rng.randrange(rng.choice([32, 256]))
        try:
            BUILT_IN.decode(bytes(payload), "")
        except Undecodable:
            refused += 1
    assert 2500 < refused < 5000


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_signed_pickle_stores_any_object():
    payload = SignedPickle(SECRET).encode(range(3), "key")
    assert SignedPickle(SECRET.encode()).decode(payload, "key") == range(3)


def test_signed_pickle_verifies_before_it_unpickles():
    codec = SignedPickle(SECRET)
    for payload in (
        b"",
        pickle.dumps(Tripwire()),
        codec.encode(Tripwire(), "other key"),
        codec.encode(1, "key")[:32] + pickle.dumps(Tripwire()),
        SignedPickle(SECRET * 2).encode(Tripwire(), "key"),
    ):
        with pytest.raises(Undecodable, match="signature"):
            codec.decode(payload, "key")


def test_signed_pickle_turns_pickle_errors_into_its_own(monkeypatch):
    codec = SignedPickle(SECRET)
    with pytest.raises(Unencodable, match="function"):
        codec.encode(lambda: None, "key")
    payload = codec.encode(Item(1), "key")
    monkeypatch.delattr(f"{Item.__module__}.Item")
    with pytest.raises(Undecodable, match="AttributeError"):
        codec.decode(payload, "key")


@pytest.mark.parametrize(("secret", "error"), [("", ValueError), (b"short", ValueError), (None, TypeError)])
def test_signed_pickle_refuses_a_bad_secret(secret, error):
    with pytest.raises(error, match="secret must"):
        SignedPickle(secret)


def test_signed_pickle_hides_its_secret():
    assert SECRET not in repr(SignedPickle(SECRET)) + repr(vars(SignedPickle(SECRET)))
