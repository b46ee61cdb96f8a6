import asyncio
import contextlib
import dataclasses
import json
import pickle

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, generate_latest

from asyncguard import Cache
from asyncguard.opentelemetry import instrument
from asyncguard.prometheus import CacheCollector
from tests.support import eventually

NAME = f"{__name__}.get_user"


async def get_user(name: str):
    await asyncio.sleep(0)
    if name == "broken":
        raise KeyError
    return {"absent": None, "big": "x" * 2000}.get(name, name)


@pytest.fixture
async def used(on_redis):
    cache = on_redis(namespace="shop", max_size=1000, memory_ttl=600)
    names = cache.bloom("names", capacity=100, error_rate=1e-6, audit_every=600)
    await names.rebuild(["secret", "other", "absent", "big", "broken"])
    get = cache.cached(key="user:{name}", ttl=600, bloom=names)(get_user)
    await on_redis(namespace="shop").cached(key="user:{name}", ttl=600)(get_user)("other")
    await asyncio.gather(*(get("secret") for _ in range(4)))
    for name in ("secret", "secret", "other", "absent", "big", "unknown", "broken"):
        with contextlib.suppress(KeyError):
            await get(name)
    yield cache


async def test_every_call_is_counted_once(used):
    stats = used.stats()
    get = stats.loaders[NAME]
    assert (get.memory_hits, get.redis_hits, get.merged, get.rejected, get.loads) == (2, 1, 3, 1, 4)
    assert (get.absent, get.errors, get.stale, get.unstored) == (1, 1, 0, {"too large": 1})
    assert get.load_times[10.0] == get.loads_ended == 4
    assert (stats.redis, stats.queued, stats.memory_entries) == ("up", 0, 3)


async def test_stats_are_frozen_and_can_be_sent_as_json(used):
    stats = used.stats()
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.outages = 1
    with pytest.raises(TypeError):
        stats.loaders[NAME].unstored["too large"] = 0
    assert json.loads(json.dumps(dataclasses.asdict(stats), allow_nan=False))["loaders"][NAME]["loads"] == 4
    assert pickle.loads(pickle.dumps(stats)) == stats


async def test_stats_and_inspect_show_an_outage(own_redis):
    own_redis.kill()
    cache = Cache(own_redis.url)
    get = cache.cached(ttl=60)(get_user)
    assert cache.stats().redis == "unused"
    assert await get.invalidate("a") is False
    stats = cache.stats()
    assert (stats.redis, stats.outages, stats.queued) == ("away", 1, 1)
    assert (await get.inspect("a")).state == "Redis is away"
    own_redis.start()
    await eventually(lambda: (cache.stats().redis, cache.stats().queued) == ("up", 0), within=30)


async def test_prometheus_reads_the_same_counters(used):
    registry, labels = CollectorRegistry(auto_describe=True), {"cache": "shop", "loader": NAME}
    registry.register(CacheCollector(used, Cache(namespace="shop")))
    read = registry.get_sample_value
    assert read("asyncguard_hits_total", {**labels, "tier": "memory"}) == 2
    assert read("asyncguard_unstored_total", {**labels, "reason": "too large"}) == 1
    assert read("asyncguard_load_seconds_bucket", {**labels, "le": "+Inf"}) == 4
    assert read("asyncguard_memory_entries", {"cache": "shop"}) == 3
    assert read("asyncguard_memory_entries", {"cache": "shop#2"}) == 0
    assert b"secret" not in generate_latest(registry)


async def test_opentelemetry_reads_the_same_counters(used):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    instrument(Cache(), meter_provider=provider)
    instrument(used, meter_provider=provider)
    data = reader.get_metrics_data()
    points = {
        (metric.name, *(value for name, value in point.attributes.items() if name != "worker")): point.value
        for metric in data.resource_metrics[0].scope_metrics[0].metrics
        for point in metric.data.data_points
    }
    assert points["asyncguard.hits", "shop", NAME, "redis"] == 1
    assert points["asyncguard.loads_within", "shop", NAME, "+Inf"] == 4
    assert points["asyncguard.redis_away", "asyncguard"] == 0
    assert "secret" not in data.to_json()


async def test_inspect_follows_an_entry_and_never_loads(cache):
    started, finish = asyncio.Event(), asyncio.Event()

    @cache.cached(key="user:{id}", ttl=600, jitter=0, tags="team:{id}", version=2)
    async def get(id: int):
        started.set()
        await finish.wait()
        return {"id": id}

    assert (await get.inspect(1)).state == "missing"
    loading = asyncio.create_task(get(1))
    await started.wait()
    assert (await get.inspect(1)).lock_holder
    finish.set()
    await loading
    info = await get.inspect(1)
    assert (info.key, info.state, info.tags, info.version) == ("user:1", "fresh", ("team:1",), "2")
    assert (info.value, info.lock_holder, info.in_memory) == ({"id": 1}, None, True)
    assert info.age + info.life_left == pytest.approx(600, abs=1)
    await cache.invalidate_tags("team:1")
    assert (await get.inspect(1)).state in ("invalidated", "missing")
