"""The names of our keys in Redis.

An entry's key has no braces, and every other key has them. So the two cannot collide, and a lock
or a fence is in the cluster slot of its entry.
"""

from collections.abc import Hashable, Sequence
from itertools import count
from zlib import crc32

from asyncguard._bounded import BoundedDict
from asyncguard._core.store import Change
from asyncguard._core.tags import ANYTHING, is_broad, is_data, is_family, is_users, unsplit
from asyncguard._core.variants import home_of
from asyncguard._redis.client.pipeline import slot_of

# On a cluster, a tag that every read checks is split by key, or its node would serve every read.
_CLUSTER_SHARDS = 32
# That are remembered. A value has the broad tags of the functions that it has called, in any order.
MOST_TAG_LISTS = 4096


class Names:
    def __init__(self, namespace: str, db: int, is_cluster: bool) -> None:
        self.prefix = namespace + ":"
        self.channel = f"{namespace}:messages:{db}"  # channels ignore the database number
        self.tag_log = f"{namespace}:{{tag-log}}"
        self.data_log = f"{namespace}:{{data-log}}"
        self.families = f"{namespace}:tag:{{~}}"
        self.sum = self.families + ANYTHING  # see heartbeat.py, also for the next
        self.flush_tokens: list[str] = []
        self.write_test = f"{namespace}:{{write-test}}"
        self.shards = _CLUSTER_SHARDS if is_cluster else 1
        self._broad = BoundedDict[tuple[tuple[str, ...], int], list[str]](MOST_TAG_LISTS)
        self._nearby: list[list[int]] = []  # for each slot, the shards on its node

    def answers(self, question_id: str) -> str:
        """The channel on which the command hears the answers to one question."""
        return f"{self.prefix}answers:{question_id}"

    def marker(self, number: int) -> str:
        """See restarts.py."""
        return f"{self.prefix}{{server-{number}}}"

    def marker_on(self, node: Hashable, owners: Sequence[Hashable]) -> str:
        """The first that is in one of its slots, if it has any."""
        markers = (each for each in map(self.marker, count()) if owners[slot_of(each) % len(owners)] == node)
        return next(markers) if node in owners else self.marker(0)

    def entry_lock_fence(self, key: str) -> tuple[str, str, str]:
        prefix = self.prefix
        entry = prefix + key
        return entry, f"{prefix}lock:{{{entry}}}", f"{prefix}fence:{{{entry}}}"

    def warm_and_turn(self, key: str) -> tuple[str, str]:
        entry = self.prefix + key
        return f"{self.prefix}warm:{{{entry}}}", f"{self.prefix}turn:{{{entry}}}"

    def place(self, owners: Sequence[Hashable]) -> None:
        """Note the node of each slot."""
        if self.shards == 1:
            return
        shards: dict[Hashable, list[int]] = {node: [] for node in set(owners)}
        for shard in range(self.shards):
            shards[owners[slot_of(self.tag("*", shard))]].append(shard)
        self._nearby = [shards[node] for node in owners]
        self.flush_tokens = sorted(self.marker_on(node, owners) + ":token" for node in shards)

    def shard(self, entry: str) -> int:
        """The shard for a new entry: one on its own node, if there is any, so that it needs no other."""
        if self.shards == 1:
            return 0
        turn, usual = divmod(crc32(home_of(entry).encode()), self.shards)
        nearby = self._nearby[slot_of(entry)] if self._nearby else None
        return usual if not nearby or usual in nearby else nearby[turn % len(nearby)]

    def shard_of(self, entry: str, named: int | None) -> int:
        """The shard of a stored entry. Release 0.1 names none."""
        if self.shards == 1:
            return 0
        return crc32(home_of(entry).encode()) % self.shards if named is None else named

    def tag(self, tag: str, shard: int) -> str:
        prefix, kind = self.prefix, tag[:1]
        if kind == "*":
            return f"{prefix}tag:{{{shard}}}{tag}"
        if kind == "#":
            return f"{prefix}fence:{{{prefix}{tag[1:]}}}"
        if kind == "@":
            return f"{prefix}tag:{{{tag[1:].partition('*')[0]}}}{unsplit(tag)}"
        # The families share a slot, so that one command changes a family and the family of all.
        return self.families + tag if kind == "~" else f"{prefix}tag:{{{tag}}}"

    def as_carried(self, key: str, tags: tuple[str, ...], named: int | None) -> tuple[str, ...]:
        """On a cluster, each broad tag names the shard that the entry under `key` reads."""
        if self.shards == 1:
            return tags
        shard = self.shard_of(self.prefix + key, named)
        return tuple([f"@{shard}{tag}" if is_broad(tag) else tag for tag in tags])

    def tags(self, tags: tuple[str, ...], shard: int) -> list[str]:
        """Every read asks for the same few broad tags, so those are remembered."""
        names = self._broad.get((tags, shard))
        if names is None:
            names = [self.tag(tag, shard) for tag in tags]
            if all(map(is_broad, tags)):
                self._broad.put((tags, shard), names)
        return names

    def all_shards(self, tag: str) -> list[str]:
        return [self.tag(tag, shard) for shard in range(self.shards if is_broad(tag) else 1)]

    def stages(self, change: Change) -> list[list[str]]:
        """The keys that a change writes, in their order. A command counts by its first key."""
        kind, name = change.kind, change.name
        if kind == "tag":
            log = [self.tag_log] if is_users(name) else [self.data_log] if is_data(name) else []
            return [log, [] if is_family(name) else self.all_shards(name), [self.families]]
        if kind == "key":
            return [[self.prefix + name], [self.families]]
        bitmap, _, builder, _ = self.filter(name)
        return [[bitmap] if kind == "members" else [bitmap, builder], [self.families]]

    def keys_of(self, change: Change) -> frozenset[str]:
        return frozenset(key for stage in self.stages(change) for key in stage)

    def filter(self, name: str) -> tuple[str, str, str, str]:
        """The bitmap, its journal, its builder's lock and its staging key."""
        bitmap = f"{self.prefix}filter:{{{name}}}"
        return bitmap, bitmap + ":journal", bitmap + ":builder", bitmap + ":staging"
