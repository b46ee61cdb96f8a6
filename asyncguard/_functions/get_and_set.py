"""Reading without a loader and storing a value in hand: `cache.get` and `cache.set`, `f.peek` and `f.set`."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from asyncguard._codec import Unencodable
from asyncguard._core.commit import commit_given
from asyncguard._core.context.choices import Choices
from asyncguard._core.context.nesting import FRAME
from asyncguard._core.engine import Engine
from asyncguard._core.lifetimes import Lifetime
from asyncguard._core.policy import Policy
from asyncguard._core.request import NOTHING, READ, REFRESH, Found, Purpose, Request
from asyncguard._core.store import LOCAL
from asyncguard._core.tags import Tags
from asyncguard._functions.loader import Loader
from asyncguard._functions.ports import Databases
from asyncguard._keys import text_key
from asyncguard._options import Duration, LoadOptions, seconds
from asyncguard._sync.bridge import run_engine
from asyncguard._sync.portal import PORTAL
from asyncguard._tokens import tick


async def peek(loader: Loader, request: Request, choices: Choices) -> Found:
    if not loader.is_in_use(choices) and not await loader.is_in_use_after_asking(choices):
        loader.count_bypass(choices)
        return NOTHING
    return await loader.engine.reader.peek(request)


def peek_blocking(loader: Loader, request: Request, choices: Choices) -> Found:
    if not loader.is_in_use(choices) and not loader.is_in_use_after_asking_blocking(choices):
        loader.count_bypass(choices)
        return NOTHING
    reader = loader.engine.reader
    if PORTAL.loop is not None and FRAME.get() is None and (hit := reader.hit_blocking(PORTAL.loop, request)):
        return hit
    return run_engine(loader.engine, reader.peek(request))


async def store(
    loader: Loader,
    request: Request,
    choices: Choices,
    value: Any,
    lifetime: Lifetime,
    late_tags: Tags = (),
    data_tags: Tags = (),
) -> bool:
    engine, policy = loader.engine, request.policy
    is_local = not policy.copy and engine.tiers.store.lock(request.key).verdict is LOCAL
    try:  # First, so that a refusal leaves the former value alone.
        payload = policy.encode(value, request.key, is_local)
    except Unencodable as error:
        raise TypeError(f"set cannot store this value: {error}") from None
    if not loader.is_in_use(choices):
        await engine.tiers.change([policy.invalidation(request.key)])
        return False
    load = await engine.reader.refresh(request, needs_slot=False)
    return await commit_given(load, value, payload, lifetime, late_tags, data_tags)


class GetAndSet:
    """The cache's own `get` and `set`, whose key comes with each call."""

    def __init__(self, engine: Engine, databases: Databases) -> None:
        self._engine = engine
        self._databases = databases

    @cached_property
    def _loader(self) -> Loader:
        # Jitter spreads reloads. With no loader, it would only lose a value early.
        policy = Policy.of("get and set", options := LoadOptions(ttl=0, jitter=0))
        policy.has_loader = False
        return Loader(self._engine, self._databases, self._engine.register(policy), options)

    def recall(self, key: str) -> Callable[[], Any] | None:
        """Give a function that returns the value, if memory has it and nothing surrounds the call."""
        engine, policy = self._engine, self._loader.policy
        key = text_key(key) if engine.partition is None else engine.prefix() + text_key(key)
        if FRAME.get() is None and (make := engine.memory.hit_variant(key, policy, policy.terms)):
            next(policy.counters.memory_hits.counter)
            return make
        return None

    async def get(self, key: str, default: Any) -> Any:
        found = await peek(self._loader, *self._request(key))
        return default if found.entry is None else found.value

    def get_blocking(self, key: str, default: Any) -> Any:
        found = peek_blocking(self._loader, *self._request(key))
        return default if found.entry is None else found.value

    async def set(self, key: str, value: Any, ttl: Duration, tags: str | Iterable[str]) -> bool:
        own_tags = self._engine.given_tags(tags) if tags else ()
        lifetime = Lifetime(seconds("ttl", ttl), renew_early=False)
        return await store(self._loader, *self._request(key, own_tags, REFRESH), value, lifetime)

    def _request(self, key: str, tags: Tags = (), purpose: Purpose = READ) -> tuple[Request, Choices]:
        loader, policy = self._loader, self._loader.policy
        choices = () if FRAME.get() is None else loader.choices(())
        key, terms = self._engine.prefix() + text_key(key), loader.terms_under(choices, policy.terms)
        return Request(policy, key, policy.tags + tags, None, tick(), terms, purpose), choices
