"""Whether a namespace was mistyped."""

from asyncguard._cache import Cache
from asyncguard._core.store import Change
from asyncguard._core.tags import EVERYTHING


async def advice_if_mistyped(cache: Cache) -> str | None:
    """An empty namespace beside others that are in use was probably mistyped."""
    if await cache._engine.tiers.store.knows([Change("tag", EVERYTHING)]):
        return None
    async with cache._backend.survey() as server:
        others = await server.namespaces()
    if others and cache._engine.options.namespace not in others:
        return f"Check --namespace: this Redis has {', '.join(others[:10])}"
    return None
