"""`asyncguard doctor`: what it checks, and how it judges what it finds."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from asyncguard._cache import Cache
from asyncguard._cli.output import print_json, print_rows, size
from asyncguard._cli.shared import NAMESPACE, Failure, Json, Namespace, Url, with_cache
from asyncguard._fleet import Server

_OLDEST = (6, 2)
_SLOW = 0.005
_NEARLY_FULL = 0.95
_EVICTS_THE_NEW = (
    "it may evict locks and the marks of invalidations, and a process that has just connected can then"
    " store a lagging row for its whole ttl"
)
_NO_INFO = "unknown: allow INFO, without which every new connection counts as a restart"

Status = Literal["ok", "warning", "failed"]
Verdict = tuple[Status, str]


class Check(NamedTuple):
    status: Status
    check: str
    detail: str


def doctor(redis: Url = "", namespace: Namespace = NAMESPACE, json: Json = False) -> None:
    """Check that Redis is reachable and fit for the cache."""
    checks = with_cache(_examine, redis, namespace)
    if json:
        print_json([check._asdict() for check in checks])
    elif len(checks) > 1:
        print_rows(checks)
    if failure := _first_failure(checks):
        raise Failure(failure)


async def trouble(cache: Cache) -> str:
    """Why another command has failed."""
    failure = _first_failure(await _examine(cache))
    return failure or f"Redis at {cache._backend.address} refused a command, or was away"


def _first_failure(checks: list[Check]) -> str | None:
    for status, name, detail in checks:
        if status == "failed":
            return detail if name == "reachability" else f"The check of {name} failed: {detail}"
    return None


async def _examine(cache: Cache) -> list[Check]:
    try:
        async with cache._backend.survey() as redis:
            servers = await redis.servers()
            no_writes, no_messages = await redis.refusal_to_write(), await redis.refusal_to_relay()
            misplaced = None if no_writes else await redis.misplacement()
    except ConnectionError as error:
        return [Check("failed", "reachability", str(error))]
    checks = [Check("ok", "reachability", ", ".join(server.name for server in servers))]
    for name, judge in (("latency", _latency), ("version", _version), ("eviction", _eviction)):
        for server in servers:
            status, detail = judge(server)
            checks.append(Check(status, name, f"{server.name}: {detail}" if len(servers) > 1 else detail))
    checks += _coverage(servers)
    for name, refusal, fine in (
        ("writes", no_writes or misplaced, "a script may write, and what it writes is read back"),
        ("pub/sub", no_messages, f"a message on {redis.channel} arrived"),
    ):
        checks.append(Check("failed" if refusal else "ok", name, refusal or fine))
    return checks


def _coverage(servers: Sequence[Server]) -> list[Check]:
    if strict := [server.name for server in servers if server.needs_full_coverage]:
        detail = (
            f"cluster-require-full-coverage is yes on {', '.join(strict)}: losing one shard stops the"
            " others too, and every call then goes to its loader. Set it to no"
        )
        return [Check("warning", "coverage", detail)]
    if all(server.needs_full_coverage is False for server in servers):
        return [Check("ok", "coverage", "the other shards go on if one is lost")]
    return []


def _latency(server: Server) -> Verdict:
    if server.latency is None:
        return "warning", "unknown: PING is refused"
    text = f"{server.latency * 1000:.2f} ms a round trip"
    return ("ok", text) if server.latency < _SLOW else ("warning", f"{text}, which every Redis hit pays")


def _version(server: Server) -> Verdict:
    if server.version is None:
        return "warning", _NO_INFO
    if tuple(map(int, re.findall(r"\d+", server.version)[:2])) < _OLDEST:
        return "failed", f"{server.version}, but {_OLDEST[0]}.{_OLDEST[1]} or later is needed"
    return "ok", server.version


def _eviction(server: Server) -> Verdict:
    policy, used, most = server.eviction_policy, server.used_bytes, server.most_bytes
    if policy is None or used is None or most is None:
        return "warning", "unknown: INFO does not tell"
    if not most:
        return "warning", f"{size(used)} used, with no limit: set maxmemory, and the policy volatile-lru"
    text = f"{policy}, {size(used)} of {size(most)} used"
    if policy.endswith("-lru"):
        return "ok", text
    if policy != "noeviction":
        return "warning", f"{text}: {_EVICTS_THE_NEW}. Set the policy volatile-lru"
    if used >= most * _NEARLY_FULL:
        return "failed", f"{text}: a full server stores nothing. Set the policy volatile-lru"
    return "warning", f"{text}: once full it stores nothing. Set the policy volatile-lru"
