"""A request that `verify=` has chosen. Once its client is answered, the app is asked again."""

import asyncio
from collections.abc import Awaitable, Callable
from os.path import commonprefix

from msgspec import json
from starlette.types import ASGIApp, Message, Scope

from asyncguard._core.request import Request
from asyncguard._http.filling.retry import after_an_empty_request
from asyncguard._http.rules.fields import Headers, decoded, lower_cased
from asyncguard._http.rules.freshness import is_passing
from asyncguard._http.rules.stored import Stored
from asyncguard._http.section import Section
from asyncguard._http.sending.listener import DISCONNECT
from asyncguard._http.sending.messages import BODY, START, end_unsent, rereadable
from asyncguard._http.sharing.anonymous import SharedRequest
from asyncguard._http.sharing.decision import Admitted
from asyncguard._http.sharing.headers import IMPERSONAL
from asyncguard._tokens import tick
from asyncguard._verify.check import Check
from asyncguard._verify.compare import where


async def verified(
    app: ASGIApp, section: Section, scope: Scope, admitted: Admitted, answer: Callable[[], Awaitable[None]]
) -> None:
    """Compares the status and the body. Headers hold dates and request ids, which always differ."""
    check, asked = Check(section.engine, scope["path"]), dict(scope)  # a copy, as routing edits the scope
    (page_key, keyed, _), place = admitted, section.place(scope)
    await answer()
    if place is None:
        return
    key = section.variant_key(page_key, asked)
    await check.find_hits(
        [Request(section.policy, key, place.tags, place.member, tick(), section.terms)],
        lambda page: isinstance(page, Stored) and page.is_reusable and section.is_for(page, asked),
    )
    with check.second_load(section.caps_loads) as has_room:
        if has_room:
            response = _Response(section.engine.options.max_size)
            page = section.policy.decode(check.hits[0].entry, key)
            request = SharedRequest(section, asked, keyed, {IMPERSONAL, *page.vary})
            try:
                async with asyncio.timeout(section.policy.options.takeover):
                    await app(request.scope, response.receive, response.send)
            finally:
                await end_unsent(request.scope, response.status)
            if (difference := response.difference_from(page)) and not response.is_personal(request):
                check.note_difference(check.hits[0], difference)
    await check.judge()


class _Response:
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self.receive = after_an_empty_request(self._leave_at_the_end)
        self._head: Message = {}
        self._body = bytearray()
        self._has_ended = asyncio.Event()

    @property
    def status(self) -> int:
        return int(self._head.get("status", 500))

    async def _leave_at_the_end(self) -> Message:
        await self._has_ended.wait()
        return {"type": DISCONNECT}

    async def send(self, message: Message) -> None:
        if message["type"] == START:
            self._head = rereadable(message)
        elif message["type"] == BODY:
            self._body += message.get("body", b"")
            if len(self._body) > self._max_size:
                raise OSError("the response is too large to compare")
            if not message.get("more_body", False):
                self._has_ended.set()

    def difference_from(self, page: Stored) -> str | None:
        """Says where. A response that is cut short, or that reports an outage, tells nothing."""
        if not self._has_ended.is_set() or is_passing(self._head["status"]):
            return None
        if self._head["status"] != page.status:
            return "status"
        old = self._content(page.headers, page.body)
        new = self._content(lower_cased(self._head.get("headers", ())), bytes(self._body))
        if old == new:
            return None
        try:
            return f"body{where(json.decode(old), json.decode(new))}"
        except (ValueError, RecursionError):
            return f"byte {len(commonprefix([old, new]))} of the body"  # noqa: RUF071 - these are no paths

    def is_personal(self, request: SharedRequest) -> bool:
        """A fill would not have stored it, so it says nothing about the page that is stored."""
        headers = lower_cased(self._head.get("headers", ()))
        request.look_for_the_address(headers, bytes(self._body))
        return request.personal_use() is not None or request.is_echoed_in(headers, bytes(self._body))

    def _content(self, headers: Headers, body: bytes) -> bytes:
        """gzip writes the time into its output."""
        return decoded(headers, body, self._max_size) or body
