"""The commonest request: a plain GET of a page that is in memory, and has no variants.

A hit is a few microseconds, of which each call of a function is a twentieth. So this repeats, in one
function, what `CacheMiddleware` does for such a request, and leaves every other to it.
"""

from collections.abc import Awaitable
from typing import Any

from msgspec import msgpack
from starlette.types import Scope, Send

from asyncguard._core.engine import Engine
from asyncguard._http.identity import unkeyed_credential
from asyncguard._http.rules.cache_status import HIT
from asyncguard._http.rules.stored import Stored
from asyncguard._http.targets import Target

_MOST_BYTES = 1024


def answer_at_once(engine: Engine, target: Target, scope: Scope, send: Send) -> Awaitable[None] | None:
    """For a cache that is in use, outside any load, with no partition and no `verify`."""
    section = target.section
    screened: Any = section.screen.sort(scope["headers"])
    if type(screened) is bytes or "user" in scope:
        return None
    keyed, conditions = screened
    if ("session" in scope or scope.get("extensions")) and unkeyed_credential(scope, keyed):
        return None
    # All that a key is made of. To compare it with the first request's is quicker than to look it up.
    asked = (
        keyed,
        scope.get("query_string"),
        scope.get("raw_path"),
        scope["path"],
        scope.get("root_path"),
        scope.get("scheme"),
    )
    first, key = target.first
    if asked != first:
        key = section.key(scope, keyed)
        if first is None and len(msgpack.encode(asked[:3])) <= _MOST_BYTES:  # Clients choose these.
            target.first = asked, key
    make = engine.memory.hit(key, target.policy)
    page = make and make()
    if type(page) is not Stored or not page.is_reusable or page.vary or page.status >= 300:
        return None
    if (leaf := target.leaf) is not None:
        target.show_route(scope, leaf)
    target.policy.counters.memory_hits.add()
    return section.delivery.send(scope, send, page, HIT, engine.clock.now() - page.born, conditions)
