"""Tags and keys that are worked out after the load."""

import time
from contextvars import ContextVar

from asyncguard import Cache


async def test_an_entry_that_lacks_the_readers_result_tags_is_a_miss(cache):
    row = {"owner": 7, "title": "old"}

    @cache.cached_many(key="post:{id}", ttl=60)
    async def untagged(ids: list[int]):
        return dict.fromkeys(ids, row)

    @cache.cached(key="post:{id}", ttl=60, tags="owner:{result.owner}")
    async def tagged(id: int):
        return row

    await untagged([1])
    await tagged(1)
    row["title"] = "new"
    await cache.invalidate_tags("owner:7")
    assert (await tagged(1))["title"] == "new"


async def test_result_tags_keep_the_partition_that_the_loader_has_switched(cache):
    tenant, row = ContextVar("tenant", default="acme"), {"owner": 7, "title": "old"}
    cache.configure(partition=tenant.get)

    @cache.cached(ttl=60, tags="owner:{result.owner}")
    async def get():
        tenant.set("public")
        return row

    await get()
    tenant.set("acme")
    row["title"] = "new"
    await cache.invalidate_tags("owner:7")
    assert (await get())["title"] == "new"


async def test_a_batch_loader_may_change_an_argument_that_is_in_the_key(cache):
    @cache.cached_many(key="user:{id}:{fields}", ttl=60)
    async def get(ids: list[int], fields: list[str]):
        fields.append("id")
        return dict.fromkeys(ids, "row")

    for _ in range(2):
        assert await get([1, 2], ["name"]) == {1: "row", 2: "row"}


async def test_an_invalidation_costs_a_hot_key_one_load_at_once_and_one_when_it_settles(redis, clock):
    loads = []
    async with Cache(redis.url, settle=20) as cache:

        @cache.cached(ttl=600)
        async def get():
            loads.append(1)
            return "row"

        began = time.monotonic()
        await get.invalidate()
        await get()
        life = (await get.inspect()).life_left + time.monotonic() - began
        # The fence ends first, or the second load would fall under it too.
        (fence,) = redis.client.keys("*:fence:*")
        assert redis.client.pttl(fence) / 1000 + 0.015 < life
        assert ([await get() for _ in range(50)], len(loads)) == (["row"] * 50, 1)
        redis.client.delete(fence)
        for _ in range(50):
            clock.skip(2.5)
            await get()
    assert len(loads) == 2
