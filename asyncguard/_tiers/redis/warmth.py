"""Which keys some process keeps warm, and whose turn it is to reload them."""

from asyncguard._pure.lifetimes import milliseconds
from asyncguard._tiers.redis import script
from asyncguard._tiers.redis.link import Link


async def take_turn(link: Link, key: str, period: float, *, alive_for: float) -> float | None:
    """0 if this process reloads now, else the seconds until the next turn. None if Redis is away."""
    batch = link.batch()
    args = (milliseconds(alive_for), milliseconds(period))
    call = batch.run(script.TAKE_TURN, link.tier.names.warm_and_turn(key), args)
    await batch.wait()
    return None if call.reply is None else float(call.reply / 1000)


async def is_kept_warm(link: Link, key: str) -> bool:
    batch = link.batch()
    name = link.tier.names.warm_and_turn(key)[0]
    batch.reads[name] = None
    await batch.wait()
    return batch.reads[name] is not None
