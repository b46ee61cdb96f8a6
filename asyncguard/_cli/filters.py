"""`asyncguard filters`."""

import dataclasses
import enum
from typing import Annotated

import typer

from asyncguard._bloom.filter import FilterInfo, describe
from asyncguard._bloom.public import BloomFilter
from asyncguard._cache import Cache
from asyncguard._cli.doctor import trouble
from asyncguard._cli.output import counted, duration, print_json, print_rows, size
from asyncguard._cli.shared import NAMESPACE, Failure, Json, Namespace, Url, filter_names, with_cache


class Action(enum.StrEnum):
    test = "test"
    add = "add"


def filters(
    action: Annotated[
        Action | None,
        typer.Argument(metavar="test|add", help="With neither, it lists the filters.", show_default=False),
    ] = None,
    name: Annotated[str | None, typer.Argument(help="The filter, such as users.", show_default=False)] = None,
    ids: Annotated[list[str] | None, typer.Argument(help="One id or more.", show_default=False)] = None,
    redis: Url = "",
    namespace: Namespace = NAMESPACE,
    json: Json = False,
) -> None:
    """List the Bloom filters, or test or add ids in one.

    As in `asyncguard filters test users 42 43`. The list scans Redis's keys.
    """
    if action is None:
        with_cache(lambda cache: _list(cache, json), redis, namespace)
    elif name is None or not ids:
        raise typer.BadParameter(f"name the filter and an id, as in `asyncguard filters {action} users 42`")
    else:
        work = _test if action is Action.test else _add
        with_cache(lambda cache: work(cache, name, ids, json), redis, namespace)


async def _list(cache: Cache, json: bool) -> None:
    clock, bitmap, names = cache._engine.clock, cache._backend.bitmap, await filter_names(cache)
    infos = [await describe(name, bitmap(name, clock, lambda: None), clock) for name in names]
    await _check_redis(cache)
    if json:
        print_json([dataclasses.asdict(info) for info in infos])
    elif infos:
        print_rows([["NAME", "STATE", "MEMBERS", "CAPACITY", "ERROR RATE", "SIZE", "AGE"], *map(_row, infos)])
    else:
        print_rows([[f"There are no filters in the namespace {cache._engine.options.namespace}."]])


async def _test(cache: Cache, name: str, ids: list[str], json: bool) -> None:
    bloom, info = await _open(cache, name)
    verdicts = dict(zip(ids, await bloom.contains_many(ids), strict=True))
    await _check_redis(cache)
    if json:
        print_json({"filter": info.name, "whole": info.whole, "reason": info.reason, "passes": verdicts})
        return
    passes = (
        f"it is a member, or among the {_error_rate(info)} of other ids that pass"
        if info.whole
        else f"as every id does, because the filter is not whole ({info.reason})"
    )
    words = {True: ["passes", passes], False: ["rejected", "it is not a member, so its loader does not run"]}
    print_rows([[id, *words[verdict]] for id, verdict in verdicts.items()])


async def _add(cache: Cache, name: str, ids: list[str], json: bool) -> None:
    bloom, _ = await _open(cache, name)
    if not await bloom.add(*ids):
        raise Failure(f"the ids were not added. {await trouble(cache)}")
    if json:
        print_json({"filter": name, "added": ids, "namespace": cache._engine.options.namespace})
    else:
        print_rows([[f"Added {counted(len(ids), 'id')} to the filter {name}."]])


async def _open(cache: Cache, name: str) -> tuple[BloomFilter, FilterInfo]:
    bloom = cache.bloom(name, capacity=1)  # with no source, it leaves the stored bitmap's size alone
    info = await bloom.info()
    await _check_redis(cache)
    if not info.whole and name not in (names := await filter_names(cache)):
        namespace = cache._engine.options.namespace
        advice = f"It has {', '.join(names[:10])}" if names else "Check --namespace"
        raise Failure(f"there is no filter {name} in the namespace {namespace}. {advice}")
    return bloom, info


async def _check_redis(cache: Cache) -> None:
    if cache.stats().redis == "away":
        raise Failure(await trouble(cache))


def _row(info: FilterInfo) -> list[str]:
    if not info.whole:
        return [info.name, "not whole", f"{info.reason}, so it lets every id through"]
    return [
        info.name,
        "whole",
        f"{info.members:,}",
        f"{info.capacity:,}",
        _error_rate(info),
        size((info.bits or 0) // 8),
        duration(info.age or 0),
    ]


def _error_rate(info: FilterInfo) -> str:
    percent = 100 * (info.error_rate or 0)
    return f"{percent:.2g}%" if percent >= 0.0001 else "<0.0001%"
