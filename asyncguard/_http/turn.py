"""A call of the app that is no load, and is under the limits on loads until its response starts."""

from asyncio import get_running_loop
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncguard._core.alarms import Alarm
from asyncguard._core.holder import HOLDER
from asyncguard._core.throttle import OTHER, USED
from asyncguard._http.listener import Listener
from asyncguard._http.section import Section


class Turn:
    """Take it, and then call the app inside `with turn:`, where a load may borrow its place."""

    __slots__ = ("_alarm", "_entered", "_section", "_slot", "_started", "try_take")

    def __init__(self, section: Section) -> None:
        self._section = section
        self._slot = section.engine.reader.waiting.slot(section.policy, section.caps_loads)
        self._alarm: Alarm | None = None
        self.try_take = self._slot.try_take

    async def take(self, listener: Listener) -> None:
        """Raises `Overloaded` or `ClientLeft`."""
        if not self.try_take():
            with listener:
                listener.listen()
                await self._section.engine.reader.waiting.queue(self._section.policy, self._slot)

    def __enter__(self) -> None:
        section = self._section
        self._entered = HOLDER.set(self._slot)
        # Where nothing is loaded, only these calls can raise a limit that overload has lowered.
        self._started = monotonic() if self._slot.function.is_lowered else 0
        # As with a load, or a hundred long polls would close their rule for good.
        self._alarm = section.engine.tiers.alarms.set(
            get_running_loop(), section.policy.options.takeover, self, self._slot.give_back
        )

    def __exit__(self, *exc_info: object) -> None:
        if self._alarm is not None:
            self._alarm.cancel(self)
            self._slot.give_back()
        try:  # noqa: SIM105 (every bypass comes this way)
            HOLDER.reset(self._entered)
        except ValueError:
            pass  # the coroutine is being closed by the garbage collector, in some other context

    def end(self) -> None:
        """The response has started."""
        if self._alarm is not None:
            self._alarm.cancel(self)
            self._alarm = None
            self._slot.give_back(USED if self._started else OTHER, self._started)

    def ending_with_the_head(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            async def end_and_send(message: Message) -> None:
                self.end()
                await send(message)

            await app(scope, receive, end_and_send)

        return watched
