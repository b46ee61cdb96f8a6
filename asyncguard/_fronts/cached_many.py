"""`@cache.cached_many`."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from asyncguard._engine.call import LOADING
from asyncguard._engine.claim import Claim
from asyncguard._engine.many import ManyRead
from asyncguard._engine.policy import Policy
from asyncguard._engine.portal import PORTAL
from asyncguard._fronts.family import Family
from asyncguard._fronts.loader import Args, Kwargs, Loader, refuse_awaitable, start_jobs_in_apps_loop
from asyncguard._pure.keys import BatchKeyPlan
from asyncguard._tiers.redis.ledger import Change


class CachedBatch(Family):
    def __init__(self, func: Callable[..., Any], plan: BatchKeyPlan, policy: Policy, loader: Loader) -> None:
        super().__init__(func, plan.single, policy, loader)
        self.batch_plan = plan

    def wrapper(self) -> Callable[..., Any]:
        func = self.func

        async def cached(*args: Any, **kwargs: Any) -> Any:
            if not self.engine.settings.enabled:
                return await func(*args, **kwargs)
            batch = _Batch(self, args, kwargs)
            try:
                while not batch.is_complete and (arguments := await batch.advance()):
                    loading = LOADING.set(batch.claims[0])
                    try:
                        outcome = await func(*arguments[0], **arguments[1])
                    except Exception as error:
                        outcome = error
                    finally:
                        LOADING.reset(loading)
                    await batch.conclude(outcome)
            finally:
                batch.read.close()
            return batch.result()

        def cached_blocking(*args: Any, **kwargs: Any) -> Any:
            if not self.engine.settings.enabled:
                return func(*args, **kwargs)
            batch = _Batch(self, args, kwargs)
            if batch.is_complete:
                return batch.result()
            start_jobs_in_apps_loop(self.engine)
            try:
                while arguments := PORTAL.run(batch.advance()):
                    loading = LOADING.set(batch.claims[0])
                    try:
                        outcome = refuse_awaitable(func(*arguments[0], **arguments[1]))
                    except Exception as error:
                        outcome = error
                    finally:
                        LOADING.reset(loading)
                    PORTAL.run(batch.conclude(outcome))
            finally:
                PORTAL.call_soon(batch.read.close)
            return batch.result()

        return cached if self.is_async else cached_blocking

    def _changes(self, args: Args, kwargs: Kwargs) -> list[Change]:
        spread = self.batch_plan.spread(args, kwargs)
        return [change for arguments in spread for change in Family._changes(self, *arguments)]


class _Batch:
    """One call."""

    def __init__(self, family: CachedBatch, args: Args, kwargs: Kwargs) -> None:
        self.read = ManyRead(family.engine, family.policy)
        self.claims: list[Claim] = []
        self._family = family
        self._args = args
        self._kwargs = kwargs
        self._ids = family.batch_plan.ids(args, kwargs)
        self._keys = self._keys_of(self._ids)
        self._unread = self.read.recall(self._keys)
        self._id_by_key: dict[str, Any] = {}
        self.is_complete = not self._unread

    async def advance(self) -> tuple[Args, Kwargs] | None:
        """The arguments of the next call of the loader, if one is needed."""
        if self._unread:
            keys, self._unread = self._unread, []
            family = self._family
            tags = [family.policy.tags] * len(keys)
            if family.plan.tags is not None:
                tags = [family.tags(*self._single(key)) for key in keys]
            await self.read.look(keys, tags, lambda key: family.member(*self._single(key)))
        self.claims = await self.read.advance()
        if not self.claims:
            return None
        ids = [self._id(claim.call.key) for claim in self.claims]
        return self._family.batch_plan.with_ids(self._args, self._kwargs, ids)

    async def conclude(self, outcome: Any) -> None:
        loader, keys = self._family.loader, [claim.call.key for claim in self.claims]
        if isinstance(outcome, Mapping):
            # By key, so that a row under 42 answers a request for "42".
            rows = dict(zip(self._keys_of(list(outcome)), outcome.values(), strict=True))
            endings = [
                loader.commit(claim, rows.get(key), *self._single(key))
                for key, claim in zip(keys, self.claims, strict=True)
            ]
        else:
            if not isinstance(outcome, Exception):
                name, kind = self._family.policy.name, type(outcome).__name__
                outcome = TypeError(f"{name} must return a dict from id to value, not a {kind}")
            endings = [loader.fail(claim, outcome, log=claim is self.claims[0]) for claim in self.claims]
        for key, value in zip(keys, await asyncio.gather(*endings, return_exceptions=True), strict=True):
            if isinstance(value, BaseException):
                raise value
            self.read.values[key] = value

    def result(self) -> dict[Any, Any]:
        values = self.read.values
        return {
            id: value
            for id, key in zip(self._ids, self._keys, strict=True)
            if (value := values[key]) is not None
        }

    def _keys_of(self, ids: list[Any]) -> list[str]:
        keys = self._family.batch_plan.keys(self._args, self._kwargs, ids)
        prefix = self._family.engine.prefix()
        return [prefix + key for key in keys] if prefix else keys

    def _id(self, key: str) -> Any:
        if not self._id_by_key:
            self._id_by_key = dict(zip(reversed(self._keys), reversed(self._ids), strict=True))
        return self._id_by_key[key]

    def _single(self, key: str) -> tuple[Args, Kwargs]:
        return self._family.batch_plan.with_id(self._args, self._kwargs, self._id(key))
