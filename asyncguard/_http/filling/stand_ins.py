"""What the client of a fill gets in place of the app's response: the former page, or 503."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from asyncguard._http.filling.line import Line
from asyncguard._http.filling.load import PageLoad
from asyncguard._http.rules.cache_status import cache_status
from asyncguard._http.rules.stored import Stored
from asyncguard._http.sending.client import Client
from asyncguard._http.sending.forward import send_overloaded


class StandIns:
    """`outcome` is the `Cache-Status` so far."""

    def __init__(self, load: PageLoad, client: Client, line: Line, outcome: str) -> None:
        self._load = load
        self._client = client
        self._line = line
        self._outcome = outcome
        self._watch: asyncio.Task[None] | None = None
        self.has_hung = False  # and the watch is answering the client, or has done so

    async def for_an_error(self, stored: Stored, outcome: str) -> None:
        await self._answer(stored, outcome)
        self._line.open()

    async def for_overload(self, outcome: str) -> None:
        if (stored := await self._load.shed()) is not None:
            await self._answer(stored, outcome)
        elif not self._client.is_answered:
            self._load.section.policy.counters.count_shed()
            await self._client.answer_by(partial(send_overloaded, cache_status=cache_status(outcome)))
        self._line.open()

    def watch_for_a_hang(self, is_too_late: Callable[[], Awaitable[bool]]) -> None:
        if self._load.can_be_spared:
            self._watch = asyncio.create_task(self._hide_a_hang(is_too_late))

    async def finish(self) -> None:
        if self._watch is not None and self.has_hung:
            await self._watch

    def close(self) -> None:
        if self._watch is not None:
            self._watch.cancel()

    async def _hide_a_hang(self, is_too_late: Callable[[], Awaitable[bool]]) -> None:
        """From a task of its own, so that a slow client cannot keep the new page from being stored.

        Outer middleware is shown nothing of the call's scope: it would close a session that is still in use.
        """
        if (found := await self._load.until_it_hangs()) is None or await is_too_late():
            return
        self.has_hung = True
        self._line.mute()
        self._load.section.policy.counters.count_answer(found.source, found.is_stale)
        await self._answer(found.value, self._outcome)

    async def _answer(self, stored: Stored, outcome: str) -> None:
        age = self._load.section.engine.clock.now() - stored.born
        await self._client.answer(stored, cache_status(outcome, "stale-if-error"), age)
