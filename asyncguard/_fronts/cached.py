"""`@cache.cached`."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ClassVar

from asyncguard._engine.background import Job, in_thread
from asyncguard._engine.claim import Claim
from asyncguard._engine.consume import StreamRefresher
from asyncguard._engine.portal import PORTAL
from asyncguard._engine.read import claim_for_refresh, read
from asyncguard._engine.warm import keep_warm
from asyncguard._fronts.family import Family
from asyncguard._fronts.loader import Args, Kwargs
from asyncguard._pure.lifetimes import is_client_error
from asyncguard._pure.options import Duration, seconds

logger = logging.getLogger("asyncguard")


class CachedFunction(Family):
    METHODS: ClassVar[dict[str, bool]] = Family.METHODS | {
        "refresh": True,
        "keep_warm": True,
        "refresh_from": True,
    }

    def wrapper(self) -> Callable[..., Any]:
        engine, policy, key_of, loader, func = self.engine, self.policy, self.plan.key, self.loader, self.func
        call, answer, raises = self.call, loader.answer, loader.not_found is not None
        may_detach = self.plan.takes_only_values and loader.lifetimes.stale_while_revalidate > 0

        async def cached(*args: Any, **kwargs: Any) -> Any:
            key = key_of(*args, **kwargs)
            if engine.partition is not None:
                key = engine.prefix() + key
            if make := engine.memory.hit(key, policy):
                return answer(make()) if raises else make()
            if not engine.settings.enabled:
                return answer(await func(*args, **kwargs))
            found = await read(call(key, args, kwargs))
            if type(found) is Claim:
                if may_detach and found.call.can_be_served():
                    found = self._detach(found, args, kwargs)
                else:
                    found = await loader.load(found, func, args, kwargs)
            return answer(found) if raises else found

        def cached_blocking(*args: Any, **kwargs: Any) -> Any:
            key = key_of(*args, **kwargs)
            if engine.partition is not None:
                key = engine.prefix() + key
            if make := engine.memory.hit(key, policy):
                return answer(make()) if raises else make()
            if not engine.settings.enabled:
                return answer(func(*args, **kwargs))
            return answer(loader.read_blocking(call(key, args, kwargs), func, args, kwargs))

        return cached if self.is_async else cached_blocking

    async def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        """Void earlier loads, load again and return the value. Readers get the former one meanwhile."""
        return self.loader.answer(await self._refresh(args, kwargs))

    @property
    def _refresh_blocking(self) -> Callable[..., Any] | None:
        return None if self.is_async else self._refresh_in_this_thread

    def keep_warm(self, /, *args: Any, every: Duration, **kwargs: Any) -> Job:
        """Keep an entry for good, and have one process reload it every so often."""
        self._refuse_background("keep_warm")
        period = seconds("every", every, allow_zero=False)
        key = self._key(args, kwargs)
        reload = partial(self._reload, key, args, kwargs)
        return self.engine.background.add(partial(keep_warm, self.engine, key, period, reload))

    def refresh_from(self, /, *args: Any, stream: str | None = None) -> Job:
        """Have one process refresh on each message of a Redis Stream, whose fields are the arguments."""
        self._refuse_background("refresh_from")
        *bound, stream = args if stream is None else (*args, stream)
        if not isinstance(stream, str) or not stream or len(bound) != self.plan.is_method:
            raise TypeError('refresh_from takes the name of a stream, as in f.refresh_from("user-updates")')

        def parse(fields: dict[str, str]) -> tuple[str, Callable[[], Awaitable[None]]]:
            args, kwargs = self.plan.from_text(fields)
            args = (*bound, *args)
            return self._key(args, kwargs), partial(self._refresh_on_message, args, kwargs)

        refresher = StreamRefresher(self.engine, stream, self.policy.name, self.policy.lock_ttl, parse)
        return self.engine.background.add(refresher.run)

    def _key(self, args: Args, kwargs: Kwargs) -> str:
        return self.engine.prefix() + self.plan.key(*args, **kwargs)

    def _refuse_background(self, method: str) -> None:
        if self.plan.ignored:
            raise TypeError(
                f"{method} cannot load {self.policy.name} in the background: its ignored argument"
                f" {self.plan.ignored[0]!r} may belong to a request."
                " Cache a function that opens its own session"
            )

    async def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function from the engine's side, where a plain one needs a thread."""
        return await (
            self.func(*args, **kwargs) if self.is_async else in_thread(partial(self.func, *args, **kwargs))
        )

    async def _claim_for_refresh(self, args: Args, kwargs: Kwargs) -> Claim | None:
        if not self.engine.settings.enabled:
            await self.engine.change(self._changes(args, kwargs))
            return None
        call = self.call(self._key(args, kwargs), args, kwargs)
        await self.engine.change(self.additions(args, kwargs))
        return await claim_for_refresh(call)

    async def _refresh(self, args: Args, kwargs: Kwargs) -> Any:
        claim = await self._claim_for_refresh(args, kwargs)
        return await (
            self.loader.load(claim, self._run, args, kwargs) if claim else self._run(*args, **kwargs)
        )

    def _refresh_in_this_thread(self, /, *args: Any, **kwargs: Any) -> Any:
        claim = PORTAL.run(self._claim_for_refresh(args, kwargs))
        value = (
            self.loader.load_blocking(claim, self.func, args, kwargs) if claim else self.func(*args, **kwargs)
        )
        return self.loader.answer(value)

    async def _refresh_on_message(self, args: Args, kwargs: Kwargs) -> None:
        try:
            await self._refresh(args, kwargs)
        except Exception as error:
            if not is_client_error(error):
                raise
            # Trying again would not help, and the former value is outdated.
            await self.engine.change(self._changes(args, kwargs))

    async def _reload(self, key: str, args: Args, kwargs: Kwargs) -> None:
        call = self.call(key, args, kwargs)
        call.is_reload = True
        if type(claim := await read(call, wait=False)) is Claim:
            await self.loader.load(claim, self._run, args, kwargs)

    def _detach(self, claim: Claim, args: Args, kwargs: Kwargs) -> Any:
        """Reload in the background, and serve the old value to this caller too."""
        task = self.engine.background.spawn(self.loader.load(claim, self.func, args, kwargs))
        task.add_done_callback(lambda _: claim.abandon())  # if it is cancelled before it starts
        return claim.call.serve()
