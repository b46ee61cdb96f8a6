"""The request that the app gets when its response is meant for everyone.

Under a `ttl` the app never asked to be cached, so it cannot be trusted to say what its pages depend on.
It is therefore shown only what is in the key, and tracing headers. A mistake then costs a hit, never a leak.

With no `ttl` most pages are not cached at all, so the first call gets the request as it is. If that call saw
something personal and its response may be shared, an empty variant that suits no request is stored instead.
That leads every client to another variant, which is made without the personal headers.
"""

import copy
import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from typing import Any
from uuid import UUID

from msgspec.structs import replace
from starlette.authentication import AuthCredentials, BaseUser, UnauthenticatedUser
from starlette.types import Scope

from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Header, Headers, decoded, without
from asyncguard._http.rules.freshness import Freshness
from asyncguard._http.rules.stored import Stored
from asyncguard._http.rules.variants import selector, varying_on
from asyncguard._http.section import Section
from asyncguard._http.sending.messages import FILLING
from asyncguard._http.sharing.carriers import LITESTAR, is_known
from asyncguard._http.sharing.headers import CONDITIONS, IMPERSONAL, is_opaque
from asyncguard._http.sharing.identity import session_state, unkeyed_credential
from asyncguard._http.sharing.refusals import OWN_TOKEN
from asyncguard._http.sharing.withheld import Address, Host, Uses, guarded, shown

_NOBODY = "unknown"  # RFC 7239's word. With None, every `request.client.host` would raise.
_NOT_FOR_USE = "unknown.invalid"  # which no page holds by chance
_BODILESS_SENDS = ("http.response.pathsend", "http.response.zerocopysend")
_SHORTEST_VALUE = 6  # below that it is a flag, such as `x-b3-sampled: 1`, and any page may contain it
_ID = re.compile(rb"[0-9A-Za-z]{8,}")
_RANDOM_ID = re.compile(rb"[0-9A-Fa-f-]{16,}")
_TOKEN = re.compile(r"[\w.+/=-]{16,}", re.ASCII)
_MOST_ECHOES = 48
_IDS_IN_STATE = ("correlation_id", "request_id", "trace_id")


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
        self._state = dict(original.get("state") or ())  # as it was before the call
        self._keyed = keyed
        self._varied = varied
        self.traces = section.hints.may_trace
        self._headers = self._shown_headers(varied, self.traces)
        self._ids = _ids_in_state(original.get("state") or {}) if self.traces else {}
        self._logged_ids = _ids_in_variables()
        is_impersonal = section.is_anonymous or IMPERSONAL in varied
        self._uses = Uses(is_clients_own=not is_impersonal)
        withheld = (*_BODILESS_SENDS, "tls") if section.is_anonymous else _BODILESS_SENDS
        extensions = original.get("extensions") or {}
        self._changes: dict[str, Any] = {
            "method": "GET",
            "headers": list(self._headers),
            "query_string": section.query(original),
            "extensions": {name: value for name, value in extensions.items() if name not in withheld},
        }
        self._host = self._watch_the_address()
        if section.is_anonymous:
            self._changes |= self._identity()
        self.scope = self._withhold(section.carriers.sort(original).withheld)
        self._session = session_state(shown(self.scope))

    def may_mislead(self, status: int) -> bool:
        """Whether the client's own request could have had another answer than this one."""
        original, section = self._original, self._section
        if self._was_misled():
            return True
        if not section.is_anonymous:
            is_impersonal = IMPERSONAL in self._varied
            lacks_headers = is_impersonal and self._headers != self._shown_headers((), self.traces)
            return lacks_headers or section.loses_parameters(status, original)
        if section.anyone or original.get("client") is not None:
            return True
        lacks_query = section.query(original) != original.get("query_string", b"")
        return lacks_query or without(original["headers"], CONDITIONS) != self._headers

    def show_routing(self) -> None:
        """Outer middleware reads what the app leaves in the scope, often as soon as the head arrives."""
        left = shown(self.scope).items()
        self._original.update(item for item in left if item[0] not in self._changes and item[0] != FILLING)
        if "state" in self._changes:
            state = self._original["state"]
            own = {LITESTAR: state[LITESTAR]} if LITESTAR in state else {}
            state.update(shown(self._changes["state"]) | own)

    def obstacle(self) -> str | None:
        """What the app has done with the request that rules out sharing its response."""
        # Session middleware further out adds its cookie where we cannot see it.
        if self._session is not None and session_state(shown(self.scope)) != self._session:
            return "session"
        if self._was_misled() and (reason := self.personal_use()):
            return reason
        if self._section.anyone:
            return None
        # Under a ttl, a session that the app has found can only have come from a cookie that it was shown.
        cookies = [
            header for header in self._headers if header[0] == b"cookie" and self._section.is_anonymous
        ]
        return unkeyed_credential(shown(self.scope), [*self._keyed, *cookies])

    def personal_use(self) -> str | None:
        """Where the app has used something withheld: "state", "scope" or "client". Logs the cure."""
        is_address = self._has_used_the_address and "client" not in self._section.site.common.shared
        name = self._uses.name or ("client" if is_address else None)
        if name is not None:
            self._section.site.refusals.report_use(self._section.policy.name, name)
        return name and name.partition(":")[0]

    def look_for_the_address(self, headers: Headers, body: bytes) -> None:
        """Code in C, such as a JSON encoder, takes the text without a sign."""
        if self._host is not None and (text := str.encode(self._host, errors="replace")) != _NOBODY.encode():
            content = decoded(headers, body, self._section.engine.options.max_size) or body
            self._host.is_used |= text in content or any(text in value for _, value in headers)

    def shows_own_token(self, headers: Headers, body: bytes) -> bool:
        """Whether the page shows a token that the app has left in the state. Logs the cure.

        Outer middleware may go on to put it into this visitor's cookie, as for a form's CSRF token.
        """
        section = self._section
        tokens = {
            f"state:{key}": value.encode()
            for key, value in shown(self._changes.get("state", {})).items()
            if isinstance(value, str) and value is not self._state.get(key) and _TOKEN.fullmatch(value)
        }
        for name in tokens.keys() - section.site.common.shared:
            if tokens[name] in (decoded(headers, body, section.engine.options.max_size) or body):
                section.site.refusals.report(OWN_TOKEN, section.policy.name, json.dumps(name))
                return True
        return False

    @property
    def _has_used_the_address(self) -> bool:
        return self._host is not None and self._host.is_used

    def _was_misled(self) -> bool:
        if self._uses.is_clients_own:
            return self._uses.was_misled
        return self._uses.name is not None or self._has_used_the_address

    def is_echoed_in(self, headers: Headers, body: bytes) -> bool:
        """Whether the response may show a tracing header that is not in its key."""
        in_the_key = {*self._varied, *(name for name, _ in self._keyed)}
        seen = [header for header in self._headers if header[0] not in in_the_key]
        if not (echoes := _echoes(seen, [*self._ids.values(), *self._logged_ids])):
            return False
        content = decoded(headers, body, self._section.engine.options.max_size)
        if content is None or len(echoes) > _MOST_ECHOES:  # A client chooses how many there are.
            return True
        values = b"\n".join(value for _, value in _split_off_tracing(headers)[0])
        return any(text in content or text in values for text in echoes)

    def page(self, status: int, headers: Headers, body: bytes, freshness: Freshness) -> tuple[Stored, Stored]:
        """The response as it is stored, and as this request's own client gets it."""
        shared, own = _split_off_tracing(headers)
        stored = Stored.of(status, shared, body, self._headers, freshness, self._section.engine.clock.now())
        if self._was_personal(stored.vary):
            empty = replace(stored, body=b"", vary=(IMPERSONAL, *stored.vary), selector="nobody")
            return empty, empty
        # The app has seen these, so they belong to the key even if this response does not say so.
        impersonal = {IMPERSONAL}.intersection(self._varied)
        usual = self._shown_headers(impersonal, False)
        if extra := impersonal.union(header[0] for header in self._headers if header not in usual):
            vary = tuple(sorted(extra.intersection(self._varied).union(stored.vary)))
            stored = replace(stored, vary=vary, selector=selector(vary, self._headers))
        answer = stored
        if self._session is not None and getattr(self.scope.get("session"), "accessed", False):
            # Session middleware further out says this for a miss, and would not for a hit.
            stored = replace(stored, headers=tuple(varying_on(stored.headers, [b"cookie"])))
            answer = stored if "session" in self._changes else answer
        return stored, replace(answer, headers=(*answer.headers, *own)) if own else answer

    def _was_personal(self, vary: Collection[bytes]) -> bool:
        """Whether the app has seen something personal that the response does not vary on."""
        if self._section.is_anonymous or IMPERSONAL in self._varied:
            return False
        if self._has_used_the_address:
            return True
        allowed = self._shown_headers({IMPERSONAL, *self._varied, *vary}, self.traces)
        # A header that is varied on comes as it was sent, so only Cookie is compared by value.
        names = {name for name, _ in allowed} - {b"cookie"}
        return any(header[0] not in names and header not in allowed for header in self._headers)

    def _shown_headers(self, varied: Collection[bytes], traces: bool) -> list[Header]:
        scope = self._original
        return self._section.sorter.for_the_app(
            scope["headers"], scope.get("scheme", "http"), varied=varied, traces=traces
        )

    def _identity(self) -> dict[str, Any]:
        """Unless the rule is for anyone, a user or a session that has come this far is in the key."""
        scope, section = self._original, self._section
        changes: dict[str, Any] = {}
        if "session" in scope and (section.anyone or isinstance(scope["session"], dict)):
            changes["session"] = _Session({} if section.anyone else copy.deepcopy(dict(scope["session"])))
        if not section.anyone:
            return changes
        if "user" in scope:
            changes["user"] = UnauthenticatedUser() if isinstance(scope["user"], BaseUser) else None
        if "auth" in scope:
            changes["auth"] = AuthCredentials() if isinstance(scope["auth"], AuthCredentials) else None
        return changes

    def _watch_the_address(self) -> Host | None:
        if not self._uses.is_clients_own:
            is_shared = "client" in self._section.site.common.shared
            client = Address((Host(_NOBODY if is_shared else _NOT_FOR_USE), 0))
        elif not (client := self._original.get("client")):  # type: ignore[assignment]
            return None
        elif type(client) is not Address:  # or else an outer middleware watches it, and must learn too
            client = Address((Host(client[0]), client[1]))
        self._changes["client"] = client
        return client[0]

    def _withhold(self, withheld: Collection[str]) -> Scope:
        """The scope for the app. It and its state are always copies, as the app may be called again."""
        original: Any = self._original
        hidden = set(withheld).difference(f"state:{name}" for name in self._ids)
        if "state" in original:
            state = original["state"] | _litestar_anew(original["state"])
            self._changes["state"] = guarded(state, "state", hidden, self._uses)
        return guarded({**original, **self._changes}, "scope", hidden, self._uses)


def _litestar_anew(state: dict[str, Any]) -> dict[str, Any]:
    """Litestar keeps the parsed request in the state. Another call needs only what its router put there."""
    if (parsed := state.get(LITESTAR)) is None:
        return {}
    fresh = type(parsed)()
    with suppress(AttributeError):
        fresh.exception_handlers = parsed.exception_handlers
    return {LITESTAR: fresh}


def _echoes(request: Headers, ids: Iterable[bytes]) -> set[bytes]:
    """The texts by which a response would betray the request: each whole value, and each id in one."""
    values = [value for name, value in request if name in known.TRACING and len(value) >= _SHORTEST_VALUE]
    values += ids
    return {*values, *(each for value in values for each in _ID.findall(value) if not each.isalpha())}


def _ids_in_state(state: Mapping[str, object]) -> dict[str, bytes]:
    """The ids that outer middleware has left in `request.state`, for the app's log."""
    found = {name: state.get(name) for name in _IDS_IN_STATE}
    texts = {
        name: str(value).encode(errors="replace")
        for name, value in found.items()
        if isinstance(value, str | UUID)
    }
    return {name: text for name, text in texts.items() if is_opaque(text) and len(text) >= _SHORTEST_VALUE}


def _ids_in_variables() -> list[bytes]:
    """The ids among what tracing and logging keep in the context. A path there may well be in its page."""
    values = (value for variable, value in copy_context().items() if is_known(variable))
    texts = (str(value).encode(errors="replace") for value in values if isinstance(value, str | UUID))
    return list(filter(_RANDOM_ID.fullmatch, texts))


def _split_off_tracing(response: Headers) -> tuple[list[Header], list[Header]]:
    """The headers of the page, and those that name one request, such as an `X-Request-ID`."""
    own = [header for header in response if header[0] in known.TRACING]
    return [header for header in response if header not in own], own
