"""The API as `help()` and an editor show it."""

import dataclasses
import inspect
import pydoc
import re
import typing

import pytest
from redis.asyncio import Redis

import asyncguard
from asyncguard import BloomFilter, Cache, CacheMiddleware, Job, Rule, SignedPickle
from asyncguard._cache import CacheKeywords
from asyncguard._functions.types import LoadKeywords
from asyncguard._options import CacheOptions, LoadOptions

ALIASES = ["AsyncCached", "SyncCached", "AsyncCachedMany", "SyncCachedMany"]
BATCH_METHODS = {"key", "invalidate", "inspect", "clear"}
METHODS = BATCH_METHODS | {"refresh", "keep_warm", "refresh_from"}
SECRET = "hunter2" * 5

cache = Cache()
users = cache.bloom("users", capacity=10)


@dataclasses.dataclass
class User:
    id: int


@cache.cached(ttl=60)
async def get_async(id: int): ...


@cache.cached(ttl=60)
def get_plain(id: int): ...


@cache.cached_many(key="a:{id}", ttl=60)
async def many_async(ids: list[int]): ...


@cache.cached_many(key="p:{id}", ttl=60)
def many_plain(ids: list[int]): ...


class Repository:
    @cache.cached(ttl=60, ignore="self")
    async def get(self, id: int): ...

    @cache.cached_many(key="r:{id}", ttl=60, ignore="self")
    async def many(self, ids: list[int]): ...


FUNCTIONS = {
    "async": (get_async, METHODS),
    "plain": (get_plain, METHODS),
    "async batch": (many_async, BATCH_METHODS),
    "plain batch": (many_plain, BATCH_METHODS),
    "unbound method": (Repository.get, METHODS),
    "method": (Repository().get, METHODS),
    "batch method": (Repository().many, BATCH_METHODS),
}


def has_own_docstring(thing):
    """Not that of its type, such as `partial`, nor the one that a dataclass makes up."""
    doc = thing.__doc__
    return bool(doc) and doc != type(thing).__doc__ and not re.match(r"\w+\(", doc)


def public_methods(thing):
    names = (name for name in dir(thing) if not name.startswith("_") and name != "sync")
    return {name for name in names if callable(getattr(thing, name))}


def undocumented(thing, names):
    return sorted(name for name in names if not has_own_docstring(getattr(thing, name)))


def defaults(record, without=""):
    fields = (field for field in dataclasses.fields(record) if field.default is not dataclasses.MISSING)
    return {field.name: field.default for field in fields if field.name != without}


def explained(thing):
    return set(re.findall(r"^ +(\w+): \S", inspect.getdoc(thing), re.MULTILINE))


@pytest.mark.parametrize("name", sorted(set(asyncguard.__all__) - set(ALIASES)))
def test_an_export_has_a_public_module_and_a_docstring(name):
    exported = getattr(asyncguard, name)
    assert exported.__module__ == "asyncguard"
    assert has_own_docstring(exported)


@pytest.mark.parametrize("thing", [Cache, cache.sync, BloomFilter, users.sync, Job], ids=repr)
def test_every_public_method_has_a_docstring(thing):
    assert public_methods(thing)
    assert not undocumented(thing, public_methods(thing))


@pytest.mark.parametrize("blocking", [False, True], ids=["itself", "sync"])
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_every_method_of_a_cached_function_has_a_docstring(kind, blocking):
    function, methods = FUNCTIONS[kind]
    thing = function.sync if blocking else function
    assert not undocumented(thing, methods | (public_methods(thing) - {"func"}))


@pytest.mark.parametrize(
    ("thing", "options"),
    [
        (Cache, defaults(CacheOptions)),
        (cache.cached, defaults(LoadOptions) | {"key": None, "ignore": (), "tags": (), "member": None}),
        (cache.cached_many, defaults(LoadOptions, "not_found") | {"ignore": (), "tags": (), "member": None}),
        (cache.get_or_load, defaults(LoadOptions) | {"tags": (), "member": None}),
        (cache.sync.get_or_load, defaults(LoadOptions) | {"tags": (), "member": None}),
        (Rule, {name: defaults(LoadOptions)[name] for name in ("jitter", "lock_ttl", "takeover", "version")}),
    ],
    ids=["Cache", "cached", "cached_many", "get_or_load", "sync.get_or_load", "Rule"],
)
def test_help_shows_every_option_with_its_default(thing, options):
    parameters = inspect.signature(thing).parameters
    assert {name: parameters[name].default for name in options} == options
    page = pydoc.render_doc(thing, renderer=pydoc.plaintext)
    for parameter in parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD
        # From Python 3.14, a type is shown as it was written.
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        assert re.search(rf"\b{parameter.name}: [^=]+{re.escape(default)}", page)


@pytest.mark.parametrize(("record", "keywords"), [(CacheOptions, CacheKeywords), (LoadOptions, LoadKeywords)])
def test_type_checkers_know_every_option(record, keywords):
    assert keywords.__optional_keys__ == defaults(record).keys()


@pytest.mark.parametrize("thing", [Cache, cache.cached, cache.bloom, Rule], ids=lambda thing: thing.__name__)
def test_every_option_is_explained(thing):
    assert not inspect.signature(thing).parameters.keys() - explained(thing) - {"path"}


def test_a_page_has_the_options_of_a_rule():
    def options(thing):
        parameters = inspect.signature(thing).parameters.values()
        return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}

    assert options(cache.page) == options(Rule)


def test_a_repr_says_which_one_it_is():
    assert repr(Cache(namespace="shop")) == "<asyncguard.Cache 'shop' in this process>"
    assert "'users'" in repr(users) and "'users'" in repr(users.sync)
    assert repr(cache) in repr(cache.sync)
    assert "/products/{id}" in repr(Rule("/products/{id}", ttl=60))


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_the_repr_of_a_cached_function_names_it(kind):
    function, _ = FUNCTIONS[kind]
    assert function.__qualname__ in repr(function)
    assert function.__qualname__ in repr(function.sync)


def test_the_repr_of_a_job_names_its_key_and_says_if_it_is_cancelled():
    job = get_async.keep_warm(4242, every=10)
    running = repr(job)
    job.cancel()
    assert "4242" in running and "cancelled" not in running and "cancelled" in repr(job)


@pytest.mark.parametrize(
    ("redis", "shown"),
    [
        (f"redis://:{SECRET}@localhost:7001/0", "localhost:7001"),
        (f"rediss://user:{SECRET}@localhost:7001/0", "localhost:7001"),
        (f"redis://localhost:7001/0?password={SECRET}", "localhost:7001"),
        (f"unix:///nowhere/redis.sock?password={SECRET}", "/nowhere/redis.sock"),
        (Redis(host="localhost", port=7001, password=SECRET), "localhost:7001"),
    ],
    ids=["password", "user", "query", "socket", "client"],
)
def test_a_repr_shows_the_address_and_never_the_password(redis, shown):
    cache = Cache(redis)  # never used, so it connects to nothing
    assert shown in repr(cache)
    middleware = CacheMiddleware(get_async, cache=cache, rules=[Rule("/", ttl=60)])
    for thing in (cache, cache.sync, cache.stats(), cache.bloom("ids", capacity=10), middleware):
        assert "hunter2" not in repr(thing)


def test_the_repr_of_a_codec_never_shows_its_secret():
    assert "hunter2" not in repr(SignedPickle(SECRET.encode()))


@pytest.mark.parametrize("name", ALIASES)
def test_the_type_of_a_cached_function_takes_arguments_at_run_time(name):
    def use(function: getattr(asyncguard, name)[[int], User] | None): ...

    annotation, _ = typing.get_args(typing.get_type_hints(use)["function"])
    parameters, value, *_ = typing.get_args(annotation)
    assert (list(parameters), value) == ([int], User)
    assert not annotation.__parameters__
