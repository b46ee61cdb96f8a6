"""`cache.get_or_load`: loads whose key and options come with each call."""

import inspect
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, TypeAlias

from asyncguard._bloom.public import filter_of
from asyncguard._bounded import BoundedDict
from asyncguard._codec import learn_return_type
from asyncguard._core.context.choices import Choices
from asyncguard._core.context.nesting import FRAME
from asyncguard._core.engine import Engine
from asyncguard._core.limits.limit import FunctionLimit
from asyncguard._core.limits.slots import Slot
from asyncguard._core.policy import Policy
from asyncguard._core.request import Found, Request
from asyncguard._core.variants import Terms
from asyncguard._functions.effects import held_by
from asyncguard._functions.loader import Loader, SingleRun, run_async
from asyncguard._functions.ports import Databases
from asyncguard._functions.verified import OneAgain, verified, verified_blocking
from asyncguard._keys import text_key
from asyncguard._options import LoadOptions, Ttl
from asyncguard._tokens import tick
from asyncguard._verify.check import is_chosen

Names: TypeAlias = str | Iterable[str]

_MOST_POLICIES = 1024


class GetOrLoad:
    def __init__(self, engine: Engine, databases: Databases) -> None:
        self._engine = engine
        self._databases = databases
        # Nothing names the function of a call, so all calls with the same max_loads share one limit.
        self._limits: dict[int, FunctionLimit[Slot]] = {}
        self._policies = BoundedDict[LoadOptions, Policy](_MOST_POLICIES)  # a version for each call, say
        self._loaders = lru_cache(maxsize=256, typed=True)(self._make_loader)
        self._learnt: set[object] = set()
        self._lifetimes_differ = False  # between calls that share a policy, and so its copies in memory

    def get(
        self, key: str, func: Any, ttl: Ttl, tags: Names, id: object, options: Mapping[str, Any]
    ) -> Coroutine[Any, Any, Any]:
        loader, key, make, is_verified = self._recall(key, func, ttl, tags, options)
        if make:
            return _answer(loader, make)
        request, choices = self._request(loader, key, func, tags, id)
        if is_verified:
            read = partial(_read, loader, request, choices, func)
            return verified(loader, OneAgain(request, func), read)
        return _read(loader, request, choices, func)

    def get_blocking(
        self, key: str, func: Any, ttl: Ttl, tags: Names, id: object, options: Mapping[str, Any]
    ) -> Any:
        loader, key, make, is_verified = self._recall(key, func, ttl, tags, options)
        if make:
            return loader.answer(make())
        request, choices = self._request(loader, key, func, tags, id)
        if is_verified:
            read = partial(_read_blocking, loader, request, choices, func)
            return verified_blocking(loader, OneAgain(request, func), read)
        return _read_blocking(loader, request, choices, func)

    def _recall(
        self, key: str, func: Any, ttl: Ttl, tags: object, options: Mapping[str, Any]
    ) -> tuple[Loader, str, Callable[[], Any] | None, bool]:
        """Give the whole key, a function that makes the answer if memory has it, and whether to verify."""
        engine = self._engine
        if not callable(func):
            if inspect.iscoroutine(func):
                func.close()
            raise TypeError(
                f"loader must be a function, as in lambda: fetch(42), not a {type(func).__name__}"
            )
        try:
            loader = self._loaders(ttl, **options)
        except TypeError:  # an option is unhashable, or wrong
            loader = self._make_loader(ttl, **options)
        given, terms = self._databases.join_before_a_hit(held_by(func)), loader.terms
        if (frame := FRAME.get()) is not None or given:
            terms = loader.terms_under(loader.choices(given), terms)
        key = text_key(key) if engine.partition is None else engine.prefix() + text_key(key)
        if engine.partitions_or_verifies and is_chosen(engine, loader.policy):
            return loader, key, None, True
        # With tags, the read path checks that the entry carries them.
        if tags or (self._lifetimes_differ and self._is_too_old(loader, key, terms)):
            return loader, key, None, False
        if (
            make := engine.memory.hit_variant(key, loader.policy, terms)
            if frame is None
            else engine.recall(frame, key, loader.policy, terms)
        ):
            loader.count_memory_hit()
        return loader, key, make, False

    def _is_too_old(self, loader: Loader, key: str, terms: Terms) -> bool:
        """Whether a call with a longer `ttl` has left a copy that this one must not take."""
        if (entry := self._engine.memory.peek(key, loader.policy, terms)) is None:
            return False
        trimmed = loader.lifetimes.trim(entry, None)
        return trimmed is not entry and trimmed.renew_at <= self._engine.clock.now()

    def _request(
        self, loader: Loader, key: str, func: Any, tags: Names, id: object
    ) -> tuple[Request, Choices]:
        policy = loader.policy
        filter = filter_of(self._engine, policy.options.bloom)
        if (id is None) != (filter is None):
            raise TypeError("get_or_load needs both bloom= and member=, the id to look up in it, or neither")
        self._learn(func)
        choices = loader.choices(self._databases.join_transactions(held_by(func)))
        all_tags = policy.tags + (self._engine.given_tags(tags) if tags else ())
        member, terms = (
            None if filter is None else filter.member(id),
            loader.terms_under(choices, loader.terms),
        )
        return Request(policy, key, all_tags, member, tick(), terms), choices

    def _make_loader(self, ttl: Ttl, **given: Any) -> Loader:
        options = LoadOptions.given("get_or_load", ttl, given)
        filter, shared = filter_of(self._engine, options.bloom), options.without_lifetimes()
        if (policy := self._policies.get(shared)) is None:
            policy = Policy.of("get_or_load", shared, audit=filter, limit=self._limits.get(shared.max_loads))
            self._policies.put(shared, policy)
            self._limits[shared.max_loads] = policy.limit
            self._engine.register(policy)
        else:
            self._lifetimes_differ = True
        return Loader(self._engine, self._databases, policy, options)

    def _learn(self, func: Callable[..., Any]) -> None:
        func = getattr(func, "func", func)  # a partial's
        code = getattr(func, "__code__", None)
        if code is not None and code not in self._learnt:
            learn_return_type(func)
            self._learnt.add(code)


async def _answer(loader: Loader, make: Callable[[], Any]) -> Any:
    return make() if loader.not_found is None else loader.answer(make())


async def _read(loader: Loader, request: Request, choices: Choices, func: Any) -> Any:
    if not loader.is_in_use(choices) and not await loader.is_in_use_after_asking(choices):
        loader.count_bypass(choices)
        return loader.answer(await loader.call_uncached(func))
    if isinstance(found := await loader.engine.reader.get(request), Found):
        return loader.answer(found.value)
    return loader.answer(await run_async(SingleRun(loader, found, func, (), {})))


def _read_blocking(loader: Loader, request: Request, choices: Choices, func: Any) -> Any:
    if not loader.is_in_use(choices) and not loader.is_in_use_after_asking_blocking(choices):
        loader.count_bypass(choices)
        return loader.answer(loader.call_uncached_blocking(func))
    return loader.answer(loader.get_blocking(request, func, (), {}))
