"""The request that the app gets when its response is meant for everyone.

Under a `ttl` the app never asked to be cached, so it cannot be trusted to say what its pages depend on.
It is therefore shown only what is in the key, and tracing headers. A mistake then costs a hit, never a leak.

With no `ttl` most pages are not cached at all, so the first call gets the request as it is. If that call saw
something personal and its response may be shared, a signpost is stored in its place: a variant that is for
no request. It leads every client to another variant, which is made without the personal headers.
"""

import copy
import logging
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from msgspec.structs import replace
from starlette.authentication import AuthCredentials, BaseUser, UnauthenticatedUser
from starlette.types import Scope

from asyncguard._http.identity import session_state, unkeyed_credential, user_id
from asyncguard._http.rules.fields import Header, Headers, decoded, without
from asyncguard._http.rules.freshness import Freshness
from asyncguard._http.rules.sharing import CONDITIONS, IMPERSONAL
from asyncguard._http.rules.stored import Stored
from asyncguard._http.rules.tracing import Echoes, ids_in_state, split_off_tracing
from asyncguard._http.rules.variants import selector, varying_on
from asyncguard._http.section import Section
from asyncguard._http.state import (
    LITESTAR,
    GuardedState,
    describes_nobody,
    litestar_anew,
    tenants_in,
    words_of_the_key,
)

logger = logging.getLogger("asyncguard")

_NOBODY = ("unknown", 0)  # RFC 7239's word. With None, every `request.client.host` would raise.
_BODILESS_SENDS = ("http.response.pathsend", "http.response.zerocopysend")


class _Session(dict[str, Any]):
    """As Starlette's, which makes a response vary on `Cookie` if the app has looked at it."""

    accessed = False

    def mark_accessed(self) -> None:
        self.accessed = True


class SharedRequest:
    """`varied` are the headers that the page is known to vary on, which so are in the key of its variant."""

    def __init__(self, section: Section, original: Scope, keyed: Headers, varied: Collection[bytes]) -> None:
        self._section = section
        self._original = original
        self._keyed = keyed
        self._varied = varied
        self._traces = section.hints.may_trace
        self._headers = self._shown_headers(varied, self._traces)
        self._ids = ids_in_state(original.get("state") or {}) if self._traces else {}
        withheld = (*_BODILESS_SENDS, "tls") if section.is_anonymous else _BODILESS_SENDS
        extensions = original.get("extensions") or {}
        self._changes: dict[str, Any] = {
            "method": "GET",
            "headers": list(self._headers),
            "query_string": section.query(original),
            "extensions": {name: value for name, value in extensions.items() if name not in withheld},
        }
        if "state" in original:
            # Always a copy, as the app may be called again.
            is_impersonal = section.is_anonymous or IMPERSONAL in varied
            self._changes["state"] = self._state() if is_impersonal else dict(original["state"])
            self._changes["state"].update(litestar_anew(original["state"]))
        if section.is_anonymous:
            self._changes |= self._identity()
        self.scope: Scope = {**original, **self._changes}
        self._session = session_state(self.scope)

    def may_mislead(self, status: int) -> bool:
        """Whether the client's own request could have had another answer than this one."""
        original, section = self._original, self._section
        if self.personal_state_read() is not None:
            return True
        if not section.is_anonymous:
            lacks_headers = IMPERSONAL in self._varied and self._headers != self._shown_headers(
                (), self._traces
            )
            return lacks_headers or section.loses_parameters(status, original)
        if without(original["headers"], CONDITIONS) != self._headers or section.anyone:
            return True
        return original.get("client") is not None or section.query(original) != original.get(
            "query_string", b""
        )

    def show_routing(self, but: str) -> None:
        """Outer middleware reads what the app leaves in the scope, often as soon as the head arrives."""
        self._original.update(
            item for item in self.scope.items() if item[0] not in self._changes and item[0] != but
        )
        if "state" in self._changes:
            state = self._original["state"]
            state.update(self._changes["state"] | ({LITESTAR: state[LITESTAR]} if LITESTAR in state else {}))

    def obstacle(self) -> str | None:
        """What the app has done with the request that rules out sharing its response."""
        # Session middleware further out adds its cookie where we cannot see it.
        if self._session is not None and session_state(self.scope) != self._session:
            return "session"
        if (name := self.personal_state_read()) is not None:
            _report_state(self._section.policy.name, name)
            return "state"
        if self._section.anyone:
            return None
        # Under a ttl, a session that the app has found can only have come from a cookie that it was shown.
        cookies = [
            header for header in self._headers if header[0] == b"cookie" and self._section.is_anonymous
        ]
        return unkeyed_credential(self.scope, [*self._keyed, *cookies])

    def personal_state_read(self) -> str | None:
        return state.personal_read if isinstance(state := self._changes.get("state"), GuardedState) else None

    def is_echoed_in(self, headers: Headers, body: bytes) -> bool:
        """Whether the response may show a tracing header that is not in its key."""
        in_the_key = {*self._varied, *(name for name, _ in self._keyed)}
        shown = [header for header in self._headers if header[0] not in in_the_key]
        if not (echoes := Echoes(shown, self._ids.values())):
            return False
        content = decoded(headers, body, self._section.engine.options.max_size)
        values = b"\n".join(value for _, value in split_off_tracing(headers)[0])
        return content is None or echoes.are_in(content) or echoes.are_in(values)

    def page(self, status: int, headers: Headers, body: bytes, freshness: Freshness) -> tuple[Stored, Stored]:
        """The response as it is stored, and as this request's own client gets it."""
        shared, own = split_off_tracing(headers)
        stored = Stored.of(status, shared, body, self._headers, freshness, self._section.engine.clock.now())
        if self._was_personal(stored.vary):
            signpost = replace(stored, body=b"", vary=(IMPERSONAL, *stored.vary), selector="nobody")
            return signpost, signpost
        # The app has seen these, so they belong to the key even if this response does not say so.
        impersonal = {IMPERSONAL}.intersection(self._varied)
        usual = self._shown_headers(impersonal, False)
        if extra := impersonal.union(header[0] for header in self._headers if header not in usual):
            vary = tuple(sorted(extra.intersection(self._varied).union(stored.vary)))
            stored = replace(stored, vary=vary, selector=selector(vary, self._headers))
        answer = stored
        if getattr(self.scope.get("session"), "accessed", False) and self._session is not None:
            # Session middleware further out says this for a miss, and would not for a hit.
            stored = replace(stored, headers=tuple(varying_on(stored.headers, [b"cookie"])))
            answer = stored if "session" in self._changes else answer
        return stored, replace(answer, headers=(*answer.headers, *own)) if own else answer

    def _was_personal(self, vary: Collection[bytes]) -> bool:
        """Whether the app has seen something personal that the response does not vary on."""
        if self._section.is_anonymous or IMPERSONAL in self._varied:
            return False
        allowed = self._shown_headers({IMPERSONAL, *self._varied, *vary}, self._traces)
        # A header that is varied on comes as it was sent, so only Cookie is compared by value.
        names = {name for name, _ in allowed} - {b"cookie"}
        return any(header[0] not in names and header not in allowed for header in self._headers)

    def _shown_headers(self, varied: Collection[bytes], traces: bool) -> list[Header]:
        scope = self._original
        return self._section.screen.for_the_app(
            scope["headers"], scope.get("scheme", "http"), varied=varied, traces=traces
        )

    def _identity(self) -> dict[str, Any]:
        """Unless the rule is for anyone, a user or a session that has come this far is in the key."""
        scope, section = self._original, self._section
        changes: dict[str, Any] = {"client": _NOBODY}
        if "session" in scope and (section.anyone or isinstance(scope["session"], dict)):
            changes["session"] = _Session({} if section.anyone else copy.deepcopy(dict(scope["session"])))
        if not section.anyone:
            return changes
        if "user" in scope:
            changes["user"] = UnauthenticatedUser() if isinstance(scope["user"], BaseUser) else None
        if "auth" in scope:
            changes["auth"] = AuthCredentials() if isinstance(scope["auth"], AuthCredentials) else None
        return changes

    def _state(self) -> dict[str, Any]:
        scope, section = self._original, self._section
        state, lifespan = scope["state"], section.site.lifespan
        if section.screen.is_of_one_user(self._keyed) or (user_id(scope) and not section.anyone):
            return dict(state)
        # Even a connection may then be the user's own.
        may_be_a_user = section.anyone and (
            section.screen.has_strangers(scope["headers"]) or unkeyed_credential(scope, ())
        )
        partition = section.engine.partition
        words = words_of_the_key(scope, self._keyed, str(partition()) if partition else "")
        tenants = tenants_in(scope, lifespan)

        def is_shown(name: str, value: object) -> bool:
            if name in self._ids or name in tenants or lifespan.holds(scope, name):
                return True
            return not may_be_a_user and describes_nobody(value, words)

        return GuardedState(state, is_shown)


@lru_cache(maxsize=100)
def _report_state(rule: str, name: str) -> None:
    logger.warning(
        "a page of %s is not shared, as it reads %r in request.state, which may describe one client. If it"
        " does not, move the middleware that sets it inside CacheMiddleware, or keep it in app.state",
        rule,
        name,
    )
