"""A response that the app is still sending, and whether it may be shared."""

import logging
from inspect import isawaitable

from starlette.responses import Response
from starlette.types import Message

from asyncguard._http.rules.fields import content_length, decoded, field, lower_cased
from asyncguard._http.rules.freshness import Freshness, assess
from asyncguard._http.rules.stored import validators
from asyncguard._http.section import Section
from asyncguard._http.sharing.refusals import NONCE

logger = logging.getLogger("asyncguard")

_POLICIES = (b"content-security-policy", b"content-security-policy-report-only")


class Draft:
    freshness: Freshness  # once `refusal` has found none

    def __init__(self, section: Section, head: Message) -> None:
        self._section = section
        self.status: int = head["status"]
        self.headers = lower_cased(head.get("headers", ()))
        self.head = {**head, "headers": self.headers}
        self.has_ended = False  # its last message has come
        self._length = content_length(self.headers)
        self._body = bytearray()
        self._is_stream = False  # its body came in several messages

    @property
    def body(self) -> bytes:
        return bytes(self._body)

    @property
    def content(self) -> bytes:
        return decoded(self.headers, self.body, self._section.engine.options.max_size) or self.body

    @property
    def is_whole(self) -> bool | None:
        """Once it has ended. None if only a clean return of the app can prove it.

        BaseHTTPMiddleware ends a stream that crashed like any other, and raises afterwards.
        """
        if self._length is not None:
            return self._length == len(self._body)
        return True if (self._body and not self._is_stream) or self.status == 204 else None

    def add(self, chunk: bytes, more: bool) -> bool:
        """False if there is no room for it."""
        if len(self._body) + len(chunk) > self._section.engine.options.max_size:
            return False
        self._body += chunk
        self._is_stream |= more
        self.has_ended = not more
        return True

    def take_body(self) -> bytes:
        body, self._body = self.body, bytearray()
        return body

    def refusal(self, delay: float) -> str | None:
        """Why its head, which took `delay` to come, rules out sharing."""
        status, headers, engine = self.status, self.headers, self._section.engine
        if (self._length or 0) > engine.options.max_size:
            return "too-large"
        has_bad_length = self._length is None and field(headers, b"content-length") is not None
        if has_bad_length or self.head.get("trailers"):
            return "framing"
        verdict = assess(status, headers, self._section.defaults, engine.clock.now(), delay)
        if isinstance(verdict, str):
            return verdict
        if any(name in _POLICIES and b"'nonce-" in value.lower() for name, value in headers):
            self._section.site.refusals.report(NONCE, self._section.policy.name)
            return "nonce"
        self.freshness = verdict
        has_a_use = verdict.is_reusable or verdict.stale_if_error or validators(status, headers)
        return None if has_a_use else "stale"

    async def veto(self) -> str | None:
        """The rule's `store_if` has the last word."""
        section = self._section
        if section.rule._store_if is None:
            return None
        response = Response(self.content, self.status)
        response.raw_headers = list(self.headers)
        try:
            verdict = section.rule._store_if(response)
            return None if (await verdict if isawaitable(verdict) else verdict) else "store-if"
        except Exception:
            logger.exception("the store_if of %s failed, so the page is not stored", section.policy.name)
            return "store-if"
