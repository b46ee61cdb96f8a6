"""One entry, read without any of the application's code."""

import re
from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from asyncguard._cache import Cache
from asyncguard._cli.doctor import trouble
from asyncguard._cli.output import brief, duration, print_json, print_rows, size
from asyncguard._cli.shared import Failure, look_up
from asyncguard._codec import Undecodable
from asyncguard._codec.outline import Layout, outline
from asyncguard._core.policy import Policy
from asyncguard._core.stats import inspection
from asyncguard._core.stats.inspection import EntryInfo
from asyncguard._core.stats.records import Stats
from asyncguard._fleet import CLASSES, SECRETS, STATS
from asyncguard._options import LoadOptions
from asyncguard._secrets import HIDDEN, Shape, masked

_LONG_WORD = re.compile(r"(?<=:)[^\s:]{16,}")
_NO_NAMES = "no running process has named the class of a <record>, so its fields are in order, text hidden"


class _Untouched:
    """The codec that leaves a payload as it is."""

    def encode(self, value: Any, key: str) -> bytes:
        return bytes(value)

    def decode(self, payload: bytes, key: str) -> bytes:
        return bytes(payload)


async def read(cache: Cache, key: str) -> EntryInfo:
    """Its `value` is the payload."""
    policy = replace(Policy.of("", LoadOptions(ttl=0)), codec=_Untouched())
    info = await inspection.inspect(cache._engine.reader, policy, key, any_version=True)
    if info.state == "Redis is away":
        raise Failure(await trouble(cache))
    return info


async def show(cache: Cache, info: EntryInfo, wait: float, json: bool) -> None:
    info = await _without_secret_names(cache, info, wait)
    info = await _with_coarse_queries(cache, info, wait)
    value, remark = (None, None) if info.value is None else await _value_in(cache, info.value, wait)
    if json:
        print_json(document(info) | {"value": value, "remark": remark})
        return
    text = "None (there is no such row)" if info.absent else "" if value is None else brief(value)
    print_rows(rows(info, [("value", text), ("remark", remark or "")]))


async def _value_in(cache: Cache, payload: bytes, wait: float) -> tuple[Any, str | None]:
    """The value as it may be shown, and a remark on what it lacks."""
    try:
        value, unknown = outline(payload, {})
    except Undecodable as error:
        return None, f"the value is not shown, as {error}"
    if unknown:
        layouts = ChainMap(*await look_up(cache, CLASSES, unknown, dict[str, Layout], wait))
        with suppress(Undecodable):  # The bare values will do.
            value, unknown = outline(payload, layouts)
    return value, _NO_NAMES if unknown else None


async def _with_coarse_queries(cache: Cache, info: EntryInfo, wait: float) -> EntryInfo:
    """An entry does not say which function has loaded it, so these are any function's."""
    if not any(" table" in source for source in info.depends_on):
        return info
    processes = await look_up(cache, STATS, (), Stats, wait)
    loaders = [loader for stats in processes for loader in stats.loaders.items()]
    remarks = {f"{remark} (of {name})" for name, each in loaders for remark in each.coarse}
    return replace(info, coarse=inspection.explaining(info.depends_on, sorted(remarks)))


async def _without_secret_names(cache: Cache, info: EntryInfo, wait: float) -> EntryInfo:
    """Only the application has the templates. If it does not answer, any long word may be a token."""
    if not (info.tags or info.depends_on):
        return info
    answers = ChainMap(*await look_up(cache, SECRETS, (), dict[str, list[Shape]], wait))
    shapes = {shape for each in answers.values() for shape in each}

    def hide(name: str) -> str:
        return masked(name, shapes) if answers else _LONG_WORD.sub(HIDDEN, name)

    def hide_change(change: str) -> str:
        return re.sub(r"(?<=^the key |^the tag ).+", lambda name: hide(name[0]), change)

    return replace(
        info,
        key=masked(info.key, shapes),
        tags=tuple(map(hide, info.tags)),
        depends_on=tuple(map(hide, info.depends_on)),
        changed=tuple(map(hide_change, info.changed)),
    )


def document(info: EntryInfo) -> dict[str, Any]:
    return {name: value for name, value in vars(info).items() if name != "in_memory"}


def rows(info: EntryInfo, contents: list[tuple[str, str]]) -> list[tuple[str, str]]:
    found = [("key", info.key), ("state", info.state), *listed("changed", info.changed)]
    if info.age is not None and info.life_left is not None and info.size is not None:
        left = duration(info.life_left) if info.life_left > 0 else f"expired {duration(-info.life_left)} ago"
        found += [
            ("age", duration(max(0, info.age))),
            ("life left", f"{left}, unless it is still kept warm" if info.warm else left),
            ("version", info.version or ""),
            ("paths", ", ".join(info.paths)),
            ("tags", ", ".join(info.tags)),
            *listed("built from", info.depends_on),
            *listed("coarse", info.coarse),
            ("size", size(info.size)),
            *contents,
        ]
    return [(name, text) for name, text in [*found, ("lock holder", info.lock_holder or "nobody")] if text]


def listed(name: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if index else name, line) for index, line in enumerate(lines)]
