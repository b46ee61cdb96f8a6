"""What the cache holds for one key, for `f.inspect` and the command line."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from asyncguard._codec import Undecodable
from asyncguard._codec.outline import outline_of
from asyncguard._core.entry import Entry
from asyncguard._core.policy import Policy
from asyncguard._core.read import Reader
from asyncguard._core.stats import tag_words
from asyncguard._core.store import Contents
from asyncguard._core.tags import key_tag
from asyncguard._core.tiers import Tiers
from asyncguard._core.variants import home_of, is_default, without_mark
from asyncguard._secrets import masked

State = Literal["fresh", "stale", "invalidated", "unreadable", "missing", "Redis is away"]
_TABLE = re.compile(r"the table (.+?)(?: by .+)?$")


@dataclass(frozen=True)
class EntryInfo:
    """What the cache holds for one key, as `f.inspect` gives it. Times are in seconds.

    Attributes:
        key: With the partition, and without the namespace. Secrets are hidden in it, and in other keys
            and tags.
        state: `fresh`; `stale` once past its `ttl`; `invalidated` if one of its tags or something that it
            was built from has changed; `unreadable` if it is of another version or class; `missing`; or
            `Redis is away`.
        lock_holder: The `host:pid` of the process that is loading it now, if any.
        in_memory: Whether this process has a copy in its memory.
        age: The time since it was stored. None if there is no entry, as are `life_left` and `size`.
        life_left: The time until it expires. It is negative once it has expired.
        warm: Whether `keep_warm` stored it. It is then served past `life_left` while it is kept warm.
        version: The `version` that it was stored under, if any.
        tags: The tags that drop it, with those of the entries that it was built from.
        size: The bytes of its encoded value.
        absent: Whether it is a stored None, which stands for a row that does not exist.
        value: A copy of the value. None too if this process cannot decode it. Printing the
            `EntryInfo` hides its secrets.
        depends_on: What it was built from: keys such as `price:1` and, in words, watched tables and rows,
            and filters. Where there were too many keys to list, their prefix: `any key like price:...`.
        paths: The paths for which `invalidate_path` drops it: a page's own, and those of pages inside it.
        changed: For an invalidated entry, what has changed since it was loaded, in words, such as
            `the key price:1` or `the tag team:7`. What Redis has evicted counts as changed.
        coarse: Under `watch`, for each table that it depends on beyond the rows that it holds: the reason and
            the query, as far as this process has seen them in the function's loads.
    """

    key: str
    state: State
    lock_holder: str | None = None
    in_memory: bool = False
    age: float | None = None
    life_left: float | None = None
    warm: bool = False
    version: str | None = None
    tags: tuple[str, ...] = ()
    size: int | None = None
    absent: bool = False
    value: Any = None
    depends_on: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    coarse: tuple[str, ...] = ()

    def __repr__(self) -> str:
        fields = vars(self) | {"value": outline_of(self.value)}
        return f"EntryInfo({', '.join(f'{name}={item!r}' for name, item in fields.items())})"


async def inspect(reader: Reader, policy: Policy, key: str, *, any_version: bool = False) -> EntryInfo:
    """Never loads, and fills no tier."""
    info = await _describe(reader, policy, key, any_version)
    if info.state == "unreadable" and not any_version:
        aside = await _describe(reader, policy, policy.terms.aside(key), any_version)
        if aside.state != "missing":
            info = aside
    return replace(info, key=masked(key))


async def _describe(reader: Reader, policy: Policy, key: str, any_version: bool) -> EntryInfo:
    tiers = reader.tiers
    copy, loader_here = tiers.memory.get(key), "this process" if key in reader.flights else None
    stored = await tiers.store.inspect(key, Contents(copy.entry if copy else None, True, False, loader_here))
    copy = tiers.memory.get(key)  # The reply to a commit may have come meanwhile.
    if stored is None:
        return EntryInfo(key, "Redis is away", in_memory=copy is not None)
    entry, now = stored.entry, tiers.clock.now()
    if entry is None:
        return EntryInfo(
            key, "unreadable" if stored.is_junk else "missing", stored.lock_holder, copy is not None
        )
    try:
        value, is_readable = policy.decode(entry, key), _has_our_version(tiers, policy, key, entry)
    except Undecodable:
        value, is_readable = None, False
    version = without_mark(entry.version)
    state: State = "fresh" if now < entry.fresh_until else "stale"
    if not stored.is_valid:
        state = "invalidated"
    elif not (is_readable or any_version):
        state = "unreadable"
    depends_on = tag_words.sources(tag for tag in entry.tags if tag != key_tag(home_of(key)))
    return EntryInfo(
        key,
        state,
        stored.lock_holder,
        in_memory=copy is not None,
        age=now - entry.stored_at,
        life_left=entry.fresh_until - now,
        warm=entry.warm,
        version=None if is_default(version) else version,
        tags=tag_words.user_tags(entry.tags),
        depends_on=depends_on,
        coarse=explaining(depends_on, list(policy.counters.coarse)),
        paths=tag_words.paths(entry.tags),
        changed=tag_words.changes(stored.changed),
        size=len(entry.payload or b""),
        absent=entry.payload is None,
        value=value,
    )


def explaining(depends_on: Collection[str], remarks: Iterable[str]) -> tuple[str, ...]:
    """Those of the remarks in `LoaderStats.coarse` that are about the tables of this entry."""
    if "any table" in depends_on:
        return tuple(remarks)
    tables = {found[1] for source in depends_on if (found := _TABLE.search(source))}
    return tuple(remark for remark in remarks if remark.partition(": ")[0] in tables)


def _has_our_version(tiers: Tiers, policy: Policy, key: str, entry: Entry) -> bool:
    copy = tiers.memory.copies.get(key)  # which has no mark
    ours = entry if copy is not None and copy.entry is entry else tiers.origin.unmarked(entry)
    return ours is not None and policy.terms.accepts(ours.version)
