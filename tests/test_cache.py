import asyncio
import dataclasses
import threading
from contextvars import ContextVar

import pytest
from starlette.exceptions import HTTPException

from asyncguard import Cache, SignedPickle


@dataclasses.dataclass
class Post:
    id: int
    owner: str


class Opaque:
    def __init__(self, value):
        self.value = value


class UpstreamError(Exception):
    def __init__(self, *, status):
        self.status = status


async def test_not_found_is_cached_and_raised_anew_to_each_caller(cache):
    loads = []

    @cache.cached(ttl=60, not_found=HTTPException(404, "gone", headers={"a": "b"}))
    async def get(status: int):
        loads.append(status)
        raise HTTPException(status)

    errors = await asyncio.gather(*(get(404) for _ in range(100)), return_exceptions=True)
    assert {(type(error), error.status_code, error.detail) for error in errors} == {
        (HTTPException, 404, "gone")
    }
    errors[0].headers["Set-Cookie"] = "mine"
    assert errors[1].headers == {"a": "b"}
    for _ in range(2):
        with pytest.raises(HTTPException, match="403"):
            await get(403)
    assert loads == [404, 403, 403]


def test_not_found_tells_statuses_apart_under_other_names(cache):
    loads = []

    @cache.cached(ttl=60, not_found=UpstreamError(status=404))
    def get(status: int):
        loads.append(status)
        raise UpstreamError(status=status)

    for status in (404, 404, 500, 500):
        with pytest.raises(UpstreamError) as raised:
            get(status)
        assert raised.value.status == status
    assert loads == [404, 500, 500]


def test_not_found_may_be_a_class_and_stands_for_a_returned_none():
    cache = Cache()
    for _ in range(2):
        with pytest.raises(KeyError):
            cache.sync.get_or_load("a", lambda: None, ttl=60, not_found=KeyError)
        with pytest.raises(FileNotFoundError) as raised:
            cache.sync.get_or_load("b", lambda: None, ttl=60, not_found=FileNotFoundError(2, "no"))
        assert raised.value.errno == 2
    with pytest.raises(TypeError, match=r"HTTPException\(404\)"):
        cache.cached(ttl=60, not_found=HTTPException)


@pytest.fixture(params=["context variable", "thread-local"])
def tenant(request):
    if request.param == "context variable":
        variable = ContextVar("tenant")
        return variable.get, variable.set
    local = threading.local()
    return lambda: getattr(local, "name", "nobody"), lambda name: setattr(local, "name", name)


def test_a_partition_keeps_keys_tags_and_invalidations_apart(new_cache, tenant):
    current, become = tenant
    cache, rows = new_cache(partition=current), {"a": 0, "b": 0}

    @cache.cached(key="post:{id}", ttl=60, tags=["posts", "owner:{result.owner}"])
    def get(id: int) -> Post:
        return Post(rows[current()], current())

    @cache.cached_many(key="post:{id}", ttl=60, tags=["posts", "owner:{result.owner}"])
    def get_many(ids: list[int]) -> dict[int, Post]:
        return {id: Post(rows[current()], current()) for id in ids}

    def as_tenant(name, action):
        become(name)
        return action()

    def both():
        return [as_tenant(name, lambda: (get(1).id, get_many([2])[2].id)) for name in "ab"]

    assert both() == [(0, 0), (0, 0)]
    for drop in (
        lambda: get.invalidate(1) and cache.sync.invalidate("post:2"),
        lambda: cache.sync.invalidate_tags("posts"),
        lambda: cache.sync.invalidate_tags("owner:a"),
        lambda: get.refresh(1) and get.refresh(2),
    ):
        rows["a"] = rows["b"] = new = rows["a"] + 1
        as_tenant("a", drop)
        assert both() == [(new, new), (0, 0)]
    assert cache.sync.clear()
    assert both() == [(4, 4), (4, 4)]


def test_a_call_with_no_tenant_fails_but_clear_needs_none():
    variable = ContextVar("tenant")
    cache = Cache(partition=lambda: variable.get())
    assert cache.sync.clear()
    with pytest.raises(LookupError):
        cache.sync.invalidate("k")
    with pytest.raises(LookupError):
        cache.sync.get_or_load("k", str, ttl=60)


def test_an_async_loader_is_never_run_for_another_threads_tenant():
    local = threading.local()
    local.name = "a"
    cache = Cache(partition=lambda: getattr(local, "name", "nobody"))

    @cache.cached(ttl=60)
    async def get():
        return "row"

    with pytest.raises(RuntimeError, match="ContextVar"):
        get.sync()


async def test_another_version_is_a_miss_and_one_invalidation_covers_both(cache):
    def release(version):
        return cache.cached(key="k", ttl=60, version=version)(lambda: f"v{version} {row}")

    old, new, row = release(1), release(2), "a"
    assert (old(), new()) == ("v1 a", "v2 a")
    row = "b"
    old.invalidate()
    assert new() == "v2 b"


@pytest.mark.parametrize("copy", [True, False])
def test_callers_share_an_object_only_if_they_ask_to(cache, copy):
    get = cache.cached(key="k", ttl=60, copy=copy)(lambda: {"items": [1]})
    get()["items"].append(2)
    assert (get() is get()) is not copy
    assert get() == {"items": [1] if copy else [1, 2]}


def test_a_tag_from_the_result_reaches_another_process(on_redis):
    reader, writer, owners = on_redis(memory_bytes=0), on_redis(), {1: "ann", 2: "bob"}

    @reader.cached(ttl=60, tags="owner:{result.owner}")
    def get(id: int) -> Post | None:
        return Post(id, owners[id]) if id in owners else None

    assert (get(1).owner, get(2).owner, get(3)) == ("ann", "bob", None)
    owners.update({1: "cy", 2: "cy"})
    writer.sync.invalidate_tags("owner:ann")
    assert (get(1).owner, get(2).owner) == ("cy", "bob")


def test_a_signed_pickle_is_read_only_with_its_secret(on_redis):
    def get(secret, value):
        codec = SignedPickle(secret * 32)
        return on_redis().sync.get_or_load("k", lambda: Opaque(value), ttl=60, codec=codec).value

    assert [get("a", 1), get("a", 2), get("b", 3)] == [1, 1, 3]


def test_configure_moves_decorated_functions_to_redis_and_keeps_other_options(redis):
    cache, row = Cache(namespace="shop"), "a"
    get = cache.cached(key="k", ttl=60)(lambda: row)
    assert get() == "a"
    row = "b"
    cache.configure(redis.url, redis_timeout=10)
    assert get() == "b"
    assert redis.client.exists("shop:k")
    with pytest.raises(ValueError, match="unset"):
        cache.configure(None, namespace="other")
    assert get.inspect().value == "b"


async def test_a_disabled_cache_calls_loaders_and_still_invalidates(on_redis):
    on, off, loads = on_redis(memory_bytes=0), on_redis(enabled=False), []

    async def load():
        loads.append(1)
        return len(loads)

    get_on, get_off = (cache.cached(key="k", ttl=60)(load) for cache in (on, off))
    assert [await get_on(), await get_off(), await off.get_or_load("k", load, ttl=60)] == [1, 2, 3]
    assert await get_on() == 1
    assert await get_off.invalidate() is True
    assert await get_on() == 4
    off.configure(enabled=True)
    assert await get_off() == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_tll": 1}, "Did you mean memory_ttl"),
        ({"enabled": "false"}, "enabled must be True or False"),
        ({"namespace": "a b"}, "namespace"),
        ({"partition": "tenant"}, "partition"),
        ({"partition": asyncio.sleep}, "plain function"),
        ({"redis_timeout": 0}, "redis_timeout"),
        ({"max_size": 1 << 30}, "max_size"),
    ],
)
def test_a_wrong_option_fails_where_it_is_written(options, message):
    for configure in (Cache, Cache().configure):
        with pytest.raises((TypeError, ValueError), match=message):
            configure(**options)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("first", "shorter"), [("old", {"ttl": 0.05}), (None, {"ttl": 600, "null_ttl": 0.05})]
)
async def test_a_shorter_ttl_of_get_or_load_applies_to_the_copy_in_memory(cache, first, shorter, is_nested):
    values = iter([first, "new"])

    async def load():
        return next(values)

    async def get(**options):
        call = lambda: cache.get_or_load("key", load, **options)  # noqa: E731
        return await (cache.get_or_load(f"outer:{options}", call, ttl=600) if is_nested else call())

    assert await get(ttl=600) == await get(ttl=100) == first
    await asyncio.sleep(0.07)
    assert await get(**shorter) == "new"
