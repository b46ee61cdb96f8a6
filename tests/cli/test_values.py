"""What `inspect` shows of a value, and of what the entry depends on."""

import dataclasses
import enum
from datetime import datetime
from typing import NamedTuple

import attrs
import msgspec
import pydantic
import pytest
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, select, text

from asyncguard import Cache, SignedPickle
from asyncguard.sqlalchemy import watch
from tests.support import Worker
from tests.support.events import Event

SECRET = "hunter2"


class Colour(enum.Enum):
    RED = 1


class Point(NamedTuple):
    x: int
    extra: dict


class Span(msgspec.Struct, frozen=True):
    start: int
    end: int


@attrs.define
class Team:
    name: str
    code: str = attrs.field(repr=False)


@dataclasses.dataclass
class Order:
    id: int
    colour: Colour
    card: str = dataclasses.field(default="4111", repr=False)


class Token(pydantic.SecretStr):
    pass


class User(pydantic.BaseModel, extra="allow"):
    name: str
    seen: datetime
    password: pydantic.SecretStr
    keys: list[pydantic.SecretBytes] = []
    token: Token | None = None
    note: str = pydantic.Field("private", repr=False)
    _headers: dict = pydantic.PrivateAttr({"X-Key": SECRET})


def user(**more):
    secrets = {"password": SECRET, "keys": [SECRET.encode()] * 2, "token": Token(SECRET)}
    return User(name="Ann", seen="2027-01-04T09:00:00+02:00", **secrets, **more)


def store(url, value, stored=None, may_end=None):
    cache = Cache(url, redis_timeout=10)
    cache.sync.get_or_load("k", lambda: value, ttl=60)
    if stored is not None:
        stored.set()
        may_end.wait_sync()


def value_in(output):
    return next(line.split(maxsplit=1)[1] for line in output.splitlines() if line.startswith("value"))


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ([Order(1, Colour.RED), Order(2, Colour.RED)], "Order(id=2, colour=Colour.RED, card=<hidden>)]"),
        (Point(1, {"y": 2}), "Point(x=1, extra={'y': 2})"),
        ({Span(1, 2): (Team("a", "b"),)}, "{Span(start=1, end=2): (Team(code=<hidden>, name='a'),)}"),
        (user(), "password=<hidden>, keys=[<hidden>, <hidden>], token=<hidden>, note=<hidden>)"),
        (user(age=3), "token=<hidden>, note=<hidden>, age=3)"),
    ],
    ids=["dataclass", "named tuple", "struct and attrs", "pydantic", "pydantic with an extra"],
)
def test_a_record_shows_its_fields(command, redis, value, shown):
    store(redis.url, value)
    assert value_in(command("inspect", "k")).endswith(shown)


def test_a_column_name_is_shown_as_text(command, redis):
    store(redis.url, {Column("id").name: 1})
    assert value_in(command("inspect", "k")) == "{'id': 1}"


def test_names_come_from_a_running_process_and_secrets_stay_hidden_without_one(script, redis):
    def inspect(*options):
        arguments = ["asyncguard", "inspect", "k", *options]
        source = f"import sys; from asyncguard._cli import main; sys.argv = {arguments}; main()"
        return script(source, url=redis.url).stdout

    stored, may_end = Event(), Event()
    with Worker(store, redis.url, user(), stored, may_end):
        stored.wait_sync()
        named = inspect("--json")
    value = msgspec.json.decode(named)["value"]
    assert (value["class"], value["fields"]["seen"]) == ("User", "2027-01-04 09:00:00+02:00")
    bare = inspect()
    assert value_in(bare).startswith("<record>(<hidden>, datetime.datetime(2027, 1, 4, 9, 0")
    assert "no running process" in bare
    assert SECRET not in named + bare


@dataclasses.dataclass
class Account:
    name: str
    hashed_password: str


def log_in(url, token, stored, may_end):
    cache = Cache(url, redis_timeout=10)

    @cache.cached(ttl=60, key="pass-of:{token}", tags="device:{token}")
    def account(token: str):
        return Account("Ann", token)

    cache.sync.get_or_load("k", lambda: account(token), ttl=60)
    stored.set()
    may_end.wait_sync()


def test_tokens_and_password_hashes_are_hidden_with_or_without_a_running_process(command, redis):
    stored, may_end, token = Event(), Event(), SECRET * 3
    with Worker(log_in, redis.url, token, stored, may_end):
        stored.wait_sync()
        named = command("inspect", "k") + command("inspect", f"pass-of:{token}")
        may_end.set()
    bare = command("inspect", "k")
    assert "Account(name='Ann', hashed_password=<hidden>)" in named
    for output in (named, bare):
        assert "pass-of:<hidden>" in output and "device:<hidden>" in output, output
    assert SECRET not in named + bare


class Loud:
    def __reduce__(self):
        return print, ("unpickled",)


def test_a_pickle_is_never_opened(command, on_redis):
    on_redis().sync.get_or_load(
        "k", lambda: [Loud(), SECRET], ttl=60, codec=SignedPickle("s" * 32), copy=False
    )
    output = command("inspect", "k")
    assert "it is pickled" in output
    assert "unpickled" not in output and SECRET not in output


@pytest.mark.parametrize("server", ["redis", "cluster"])
def test_an_invalidated_entry_says_what_changed(command, request, server):
    url = request.getfixturevalue(server).url
    cache = Cache(url, redis_timeout=10, settle=0)
    price = cache.cached(key="price:{id}", tags="item:{id}", ttl=600)(lambda id: 5)
    card = cache.cached(key="card:{id}", ttl=600)(lambda id: price(id) + price(0))
    for change, words in [
        (lambda: price.invalidate(1), "the key price:1"),
        (lambda: cache.sync.invalidate_tags("item:0"), "the tag item:0"),
        (price.clear, "all entries of price:{}, as by its clear()"),
        (cache.sync.clear, "the whole cache, as by cache.clear()"),
    ]:
        card(1)
        assert (card.inspect(1).state, card.inspect(1).changed) == ("fresh", ())
        change()
        assert card.inspect(1).changed == (words,)
        assert f"changed      {words}\n" in command("inspect", "card:1", "--redis", url)


def test_watched_tables_and_rows_are_named(command, on_redis, tmp_path):
    cache, engine = on_redis(), create_engine(f"sqlite:///{tmp_path}/app.db")

    def run(sql, **parameters):
        with engine.begin() as connection:
            result = connection.execute(text(sql), parameters)
            return result.scalar() if result.returns_rows else None

    run("CREATE TABLE posts (id INTEGER PRIMARY KEY)")
    watch(cache, engine)
    cache.sync.get_or_load("count", lambda: run("SELECT count(*) FROM posts"), ttl=60)
    assert command("inspect", "count", "--json")["depends_on"] == ["inserts and deletes in the table posts"]
    run("INSERT INTO posts VALUES (1)")
    assert command("inspect", "count", "--json")["changed"] == ["inserts and deletes in the table posts"]

    posts = Table("posts", MetaData(), Column("id", Integer, primary_key=True))

    def load_one():
        with engine.connect() as connection:
            return connection.scalar(select(posts).where(posts.c.id == 1))

    cache.sync.get_or_load("post", load_one, ttl=60)
    run("DELETE FROM posts")
    info = command("inspect", "post", "--json")
    assert info["depends_on"] == info["changed"] == ["rows of the table posts by id"]
    assert cache.stats().changed_tables == {"posts": 2}
    assert "changed tables  posts 2" in command("stats", "--wait", "30")
    engine.dispose()
