"""Which keys some process keeps warm, and whose turn it is to reload them."""

import asyncio

from asyncguard._core.lifetimes import milliseconds
from asyncguard._redis import script
from asyncguard._redis.links.link import Link, Links

# Readers apply `ttl` themselves. Until this has passed, a keeper that restarts finds the value.
_LINGER = 3600


class RedisTurns:
    def __init__(self, links: Links) -> None:
        self._links = links

    async def take(
        self, key: str, keeper: str, *, alive_for: float, period: float, patience: float
    ) -> float | None:
        pipeline = self._links.current().pipeline()
        args = (keeper, milliseconds(alive_for), milliseconds(period), milliseconds(patience))
        item = pipeline.run(script.TAKE_TURN, self._links.tier.names.warm_and_turn(key), args)
        await pipeline.wait()
        return None if item.reply is None else float(item.reply / 1000)

    def leave(self, loop: asyncio.AbstractEventLoop, key: str, keeper: str) -> None:
        if (link := self._links.if_open(loop)) is not None:
            keys = (*self._links.tier.names.warm_and_turn(key), self._links.tier.names.prefix + key)
            link.pipeline().run(script.STOP_KEEPING, keys, (keeper, milliseconds(_LINGER)))


async def is_kept_warm(link: Link, key: str) -> bool:
    pipeline = link.pipeline()
    name = link.tier.names.warm_and_turn(key)[0]
    call = pipeline.send(name, b"EXISTS", name)
    await pipeline.wait()
    return bool(call.reply)
