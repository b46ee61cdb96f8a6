"""What the commands share: their options, the cache that those describe, and what they ask of it."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import typer
from msgspec import DecodeError, msgpack

from asyncguard._cache import Cache
from asyncguard._core.store import Change
from asyncguard._core.tags import EVERYTHING
from asyncguard._fleet import Answer, Answers
from asyncguard._options import CacheOptions

T = TypeVar("T")

# A person waits here, perhaps over a tunnel, and there is no loader to fall back on.
_TIMEOUT = 3
NAMESPACE = CacheOptions().namespace

Url = Annotated[
    str,
    typer.Option("--redis", envvar="REDIS_URL", metavar="URL", show_default=False, help="The cache's Redis."),
]
Namespace = Annotated[str, typer.Option(envvar="ASYNCGUARD_NAMESPACE", help="The cache's namespace.")]
Partition = Annotated[str | None, typer.Option(help="The tenant, if the cache has a partition.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Wait = Annotated[
    float, typer.Option(min=0.1, max=60, metavar="SECONDS", help="How long a running process has to answer.")
]


class Failure(Exception):
    pass


def with_cache(
    work: Callable[[Cache], Coroutine[Any, Any, T]], url: str, namespace: str, partition: str | None = None
) -> T:
    if not url.strip():
        raise Failure("set REDIS_URL, or pass --redis redis://host:6379/0")
    tenant = None if partition is None else lambda: partition
    cache = Cache(url, namespace=namespace, partition=tenant, redis_timeout=_TIMEOUT, memory_bytes=0)
    return asyncio.run(work(cache))


async def advice_if_mistyped(cache: Cache) -> str | None:
    """An empty namespace beside others that are in use was probably mistyped."""
    if await cache._engine.tiers.store.knows([Change("tag", EVERYTHING)]):
        return None
    async with cache._backend.survey() as server:
        others = await server.namespaces()
    if others and cache._engine.options.namespace not in others:
        return f"Check --namespace: this Redis has {', '.join(others[:10])}"
    return None


async def filter_names(cache: Cache) -> list[str]:
    async with cache._backend.survey() as server:
        return await server.filter_names()


async def look_up(cache: Cache, topic: str, names: Collection[str], kind: type[T], wait: float) -> list[T]:
    """What each process knows of these names. Nothing, if the channel is refused."""
    try:
        async with cache._backend.survey() as server:
            return [body for _, body in bodies(await server.ask(topic, sorted(names), wait), kind)]
    except ConnectionError:
        return []


def bodies(answers: Answers, kind: type[T]) -> list[tuple[Answer, T]]:
    """Those that are of this kind. Another release's may not be."""
    found = []
    for answer in answers.heard:
        with suppress(DecodeError, UnicodeDecodeError, RecursionError):
            found.append((answer, msgpack.decode(answer.body, type=kind)))
    return found
