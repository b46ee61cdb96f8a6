"""The commonest requests: a plain GET that memory can answer, or that plainly passes the cache by.

A hit is a few microseconds, of which each call of a function is a twentieth. So this repeats, in one
function, what admission.py does for such a request, and leaves every other to it.
"""

from collections.abc import Awaitable
from typing import Any

from msgspec import msgpack
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncguard._core.engine import Engine
from asyncguard._http.identity import is_authenticated, unkeyed_credential
from asyncguard._http.overload import forward
from asyncguard._http.refusals import because_of_the_response
from asyncguard._http.rules.cache_status import HIT
from asyncguard._http.rules.fields import Headers
from asyncguard._http.rules.stored import Stored, Unshared
from asyncguard._http.section import Section
from asyncguard._http.state import TENANT_NAMES
from asyncguard._http.targets import Target

_MOST_BYTES = 1024


def answer_at_once(
    app: ASGIApp, engine: Engine, target: Target, scope: Scope, receive: Receive, send: Send
) -> Awaitable[None] | None:
    """For a cache that is in use, outside any load, with no partition and no `verify`."""
    section = target.section
    if (leaf := target.leaf) is not None:
        target.show_route(scope, leaf)
    screened: Any = section.screen.sort(scope["headers"])
    if type(screened) is bytes:
        return forward(app, section, scope, receive, send, section.site.refusals[screened])
    keyed, conditions = screened
    may_name_somebody = "user" in scope or "session" in scope or scope.get("state") or scope.get("extensions")
    if may_name_somebody and _names_somebody(scope, keyed):
        return None
    # All that a key is made of. To compare it with the first request's is quicker than to look it up.
    asked = (
        scope.get("query_string"),
        scope.get("raw_path"),
        scope["path"],
        scope.get("root_path"),
        scope.get("scheme"),
        "",
        tuple(keyed),
    )
    first, key = target.first
    if asked != first:
        key = section.keys[asked] if first else _first_key(target, asked)
    make = engine.memory.hit(key, target.policy)
    page = make and make()
    if type(page) is not Stored:
        return _passing_by(app, section, key, page, scope, receive, send)
    if not page.is_plain:
        return None
    target.policy.counters.memory_hits.add()
    return section.delivery.send(scope, send, page, HIT, engine.clock.now() - page.born, conditions)


def _names_somebody(scope: Scope, keyed: Headers) -> bool:
    """Whether the scope has a user or a tenant for the key, or a credential."""
    if is_authenticated(scope.get("user")) or not TENANT_NAMES.isdisjoint(scope.get("state") or ()):
        return True
    return unkeyed_credential(scope, keyed) is not None


def _first_key(target: Target, asked: tuple[Any, ...]) -> str:
    key = target.section.key_of(asked)
    if len(msgpack.encode((asked[0], asked[1], asked[-1]))) <= _MOST_BYTES:  # Clients choose these.
        target.first = asked, key
    return key


def _passing_by(
    app: ASGIApp, section: Section, key: str, note: object, scope: Scope, receive: Receive, send: Send
) -> Awaitable[None] | None:
    if type(note) is not Unshared or key in section.hints.occupants:
        return None
    return forward(app, section, scope, receive, send, because_of_the_response(note.reason))
