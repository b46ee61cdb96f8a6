import functools
import gc
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Awaitable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, make_dataclass
from typing import Annotated, Any, Literal, NewType, Optional, Protocol, TypedDict, TypeVar

import pytest
import sqlalchemy.orm
import sqlmodel
from typing_extensions import TypeAliasType

from asyncguard._codec import BUILT_IN, Undecodable, Unencodable, allows_none, learn_return_type
from tests.pure.test_codec_support import Item, round_trip

PRELUDE = """
import enum, sys
from dataclasses import dataclass
from typing import *
from asyncguard._codec import *
"""

APP = """
from datetime import datetime
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo
import attrs, msgspec, pydantic
from typing_extensions import TypeAliasType

if TYPE_CHECKING:
    from nowhere import Missing

T = TypeVar("T")

def early() -> "dict[Missing, list[Late]] | None": ...
learn_return_type(early)

class Role(enum.Enum):
    ADMIN = 1

class User(pydantic.BaseModel):
    id: UUID
    balance: Annotated[Decimal, pydantic.AfterValidator(lambda value: value)]
    role: Role
    seen: list[datetime]
    home: pydantic.HttpUrl
    password: pydantic.SecretStr
    pet: "Pet"

class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]

class Note(msgspec.Struct):
    text: str

@attrs.define
class Cursor:
    note: Optional["Note"]

class Reply(TypedDict):
    page: Page[User]
    cursor: Annotated[Cursor, "the next page"]

def load() -> TypeAliasType("Replies", list[Reply]): ...
learn_return_type(load)

@dataclass(slots=True)
class Pet:
    name: str

@dataclass(slots=True)
class Dog(Pet):
    tricks: int

class Late(NamedTuple):
    id: int

def value():
    User.model_rebuild()
    seen = ["2024-01-02T03:04:05Z", datetime(2024, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo"))]
    user = User(id=UUID(int=1), balance="1.10", role=1, seen=seen, home="http://a.example",
                password="secret", pet=Dog("Rex", 2))
    return [{"page": Page[User](items=[user]), "cursor": Cursor(Note("a"))}, Late(1)]
"""

READ = """
try:
    print(BUILT_IN.decode(bytes.fromhex(sys.argv[1]), ""))
except Undecodable:
    print("miss")
"""


def run(source, *arguments):
    command = [sys.executable, "-W", "error", "-c", PRELUDE + source, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def returning(annotation):
    def loader(): ...

    loader.__annotations__["return"] = annotation
    return loader


def test_a_second_process_decodes_from_the_annotation_alone():
    payload = run(APP + "print(BUILT_IN.encode(value(), '').hex())")
    check = "hit = BUILT_IN.decode(bytes.fromhex(sys.argv[1]), '')\n"
    check += "print(hit == value(), repr(hit) == repr(value()))"
    assert run(APP + check, payload) == "True True"


def test_a_record_whose_fields_changed_is_a_miss():
    def release(fields):
        return f"@dataclass\nclass Row: {fields}\ndef load() -> Row: ...\nlearn_return_type(load)\n"

    payload = run(release("a: int; b: int") + "print(BUILT_IN.encode(Row(1, 2), '').hex())")
    assert run(release("a: int; b: int") + READ, payload) == "Row(a=1, b=2)"
    for fields in ("b: int; a: int", "a: int; b: str", "a: int; b: int; c: int = 0"):
        assert run(release(fields) + READ, payload) == "miss"


def test_twins_are_not_confused_by_processes_that_know_one_each():
    twins = "def make():\n  @dataclass\n  class Row: a: int\n  return Row\nOne, Other = make(), make()\n"
    payload = run(twins + "print(BUILT_IN.encode(One(1), '').hex())")
    assert run(twins + "def load() -> Other: ...\nlearn_return_type(load)" + READ, payload) == "miss"


def test_optional_libraries_are_not_imported():
    source = "@dataclass\nclass Row: a: int\nBUILT_IN.encode(Row(1), '')\n"
    assert run(source + "print({'pydantic', 'attr', 'sqlalchemy', 'numpy'} & set(sys.modules))") == "set()"


def test_classes_of_one_name_each_get_their_own_values():
    def store():
        record = make_dataclass("Twin", ["a"])(1)
        return record, BUILT_IN.encode(record, "")

    _, ambiguous = store()
    with ThreadPoolExecutor(4) as pool:
        stored = [future.result() for future in [pool.submit(store) for _ in range(8)]]
    assert all(type(BUILT_IN.decode(payload, "")) is type(record) for record, payload in stored)
    with pytest.raises(Undecodable):
        BUILT_IN.decode(ambiguous, "")


@pytest.mark.parametrize("fields", [["a"], ["a", "b"]])
def test_entries_of_a_class_from_before_a_reload_are_misses(fields, monkeypatch):
    def define(fields):
        cls = make_dataclass("Reloaded", fields)
        cls.__module__ = __name__
        monkeypatch.setitem(globals(), "Reloaded", cls)
        learn_return_type(returning(cls))
        return cls(*fields)

    old = define(["a"])
    payload = BUILT_IN.encode(old, "")
    new = define(fields)
    with pytest.raises(Undecodable):
        BUILT_IN.decode(payload, "")
    assert (round_trip(old), round_trip(new)) == (old, new)


class HeroBase(sqlmodel.SQLModel):
    name: str


class Hero(HeroBase, table=True):
    __tablename__ = "codec_hero"
    id: int = sqlmodel.Field(primary_key=True)


class Base(sqlalchemy.orm.MappedAsDataclass, sqlalchemy.orm.DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "row"
    id: sqlalchemy.orm.Mapped[int] = sqlalchemy.orm.mapped_column(primary_key=True)


@dataclass
class Team:
    heroes: "list[Hero]"


@pytest.mark.parametrize("annotation", [Hero, Row, list[Hero] | None, "Missing | Row", Team, Team | None])
def test_an_orm_class_in_the_annotation_is_an_error_that_shows_the_fix(annotation):
    with pytest.raises(TypeError, match=r"mapped by an ORM.*model_validate"):
        learn_return_type(returning(annotation))


def test_orm_rows_are_refused_but_their_plain_base_is_not():
    learn_return_type(returning(HeroBase))
    assert round_trip(HeroBase(name="a")) == HeroBase(name="a")
    for row in (Hero(id=1, name="a"), Row(id=1)):
        with pytest.raises(Unencodable, match="ORM"):
            BUILT_IN.encode(row, "")


class Shaped(TypedDict):
    inner: "Shaped"


class Anything(Protocol):
    pass


Json = TypeAliasType("Json", "list[Json] | int")


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        *[
            (hint, False)
            for hint in (int, Item, list[None], int | str, "Item", "list[Missing]", Shaped, Json)
        ],
        *[(hint, False) for hint in (Literal[1], Annotated[int, None], NewType("Id", int), Awaitable[int])],
        *[(hint, True) for hint in (None, Any, object, Hashable, Anything, TypeVar("T"), Literal[1, None])],
        *[
            (hint, True)
            for hint in (Item | None, Optional["Item"], Annotated[int | None, 1], Awaitable[None])
        ],
        *[
            (hint, True)
            for hint in ("None", "Missing", "Missing[int]", "list[Missing] | None", "not a type!")
        ],
        (TypeAliasType("Maybe", int | None), True),
    ],
    ids=str,
)
def test_allows_none(annotation, expected):
    learn_return_type(returning(annotation))
    assert allows_none(returning(annotation)) is expected


def test_the_annotation_of_any_callable_is_found():
    class Loader:
        def __call__(self) -> "Item": ...

    wrapped = functools.cache(returning("Item"))
    assert not any(map(allows_none, [Loader(), Loader().__call__, wrapped, functools.partial(wrapped), Item]))
    assert all(map(allows_none, [lambda: 1, len, {}.get]))


def test_a_class_that_is_defined_for_each_call_is_not_kept_for_ever(monkeypatch):
    monkeypatch.setattr("asyncguard._codec.table._MAX_PRIVATE_TAGS", 2)
    monkeypatch.setattr("asyncguard._codec.table.TABLE._private", deque())

    def decorate():
        row = make_dataclass("RowOfOneCall", ["id"])
        learn_return_type(returning(row))
        return weakref.ref(row)

    rows = [decorate() for _ in range(6)]
    gc.collect()
    assert [row() is None for row in rows] == [True] * 4 + [False] * 2
