"""The options that the commands share, and the cache that they describe."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer

from asyncguard._cache import Cache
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
    work: Callable[[Cache], Awaitable[T]], url: str, namespace: str, partition: str | None = None
) -> T:
    if not url.strip():
        raise Failure("set REDIS_URL, or pass --redis redis://host:6379/0")
    tenant = None if partition is None else lambda: partition
    cache = Cache(url, namespace=namespace, partition=tenant, redis_timeout=_TIMEOUT, memory_bytes=0)

    async def main() -> T:
        return await work(cache)

    return asyncio.run(main())
