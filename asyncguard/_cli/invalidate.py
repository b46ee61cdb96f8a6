"""`asyncguard invalidate`."""

import enum
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated
from urllib.parse import unquote

import typer

from asyncguard._bloom.arithmetic import digests
from asyncguard._cache import Cache
from asyncguard._cli.doctor import trouble
from asyncguard._cli.output import print_json, print_rows
from asyncguard._cli.shared import (
    NAMESPACE,
    Failure,
    Json,
    Namespace,
    Partition,
    Url,
    advice_if_mistyped,
    filter_names,
    with_cache,
)
from asyncguard._core.store import Change


class Kind(enum.StrEnum):
    key = "key"
    tag = "tag"
    path = "path"


async def _tell_filters(cache: Cache, ids: list[str]) -> None:
    """Running processes hear of the invalidation, but one that starts later would reject a new row.

    Without the templates, any part of the name may be an id in any filter.
    """
    names = await filter_names(cache)
    await cache._engine.tiers.change([Change("members", name, digests=digests(ids)) for name in names])


def invalidate(
    kind: Annotated[Kind, typer.Argument(metavar="key|tag|path")],
    name: Annotated[str, typer.Argument(help="Such as user:42, team:7 or /products/42.")],
    redis: Url = "",
    namespace: Namespace = NAMESPACE,
    partition: Partition = None,
    literal: Annotated[bool, typer.Option("--literal", help="A * or a brace is part of the name.")] = False,
    json: Json = False,
) -> None:
    """Drop a key, a tag or a path, in Redis and in every process."""

    async def work(cache: Cache) -> None:
        methods: dict[Kind, Callable[..., Awaitable[bool]]] = {
            Kind.key: cache.invalidate,
            Kind.tag: cache.invalidate_tags,
            Kind.path: cache.invalidate_path,
        }
        try:
            is_delivered = await methods[kind](name, literal=literal)
        except ValueError as error:
            raise Failure(str(error).replace("literal=True", "--literal")) from None
        if not is_delivered:
            raise Failure(f"the {kind} {name} was not invalidated. {await trouble(cache)}")
        if kind is not Kind.path and (ids := [unquote(part) for part in name.split(":")[1:]]):
            with suppress(ConnectionError):  # SCAN may be refused, and the invalidation stands.
                await _tell_filters(cache, ids)
        if advice := await advice_if_mistyped(cache):
            raise Failure(f"nothing is stored in the namespace {namespace}, so nothing was dropped. {advice}")

    with_cache(work, redis, namespace, partition)
    if json:
        print_json({"invalidated": kind.value, "name": name, "namespace": namespace, "partition": partition})
    else:
        print_rows([[f"Invalidated the {kind} {name} in the namespace {namespace}."]])
