"""How much of Redis's memory a cached value takes, with its key and whatever else the library keeps."""

from dataclasses import dataclass

from benchmarks import values
from benchmarks.adapters import SETUPS, open_adapter
from benchmarks.remote import Remote
from benchmarks.results import OURS, SpaceResult, require
from benchmarks.setups import Tier, select
from tests.support import RedisServer


@dataclass(frozen=True)
class SpaceRow:
    name: str
    title: str
    records: int
    keys: int

    def run(self, effort):
        setups = [each for each in select(SETUPS, Tier.REDIS, peers=effort.peers) if _is_compared(each)]
        return SpaceResult(self.name, self.title, {setup.library: self._bytes(setup) for setup in setups})

    def _bytes(self, setup):
        with RedisServer() as redis, Remote(_Filler(self.records), deadline=120) as filler:
            filler.ask("start", setup, redis.url)
            filler.ask("fill", range(-5, 0))  # which loads scripts, and opens connections
            before = _used(redis)
            filler.ask("fill", range(self.keys))
            return round((_used(redis) - before) / self.keys)


def _is_compared(setup):
    return setup.library == OURS or setup.at_defaults


def _used(redis):
    memory = redis.client.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]


class _Filler:
    def __init__(self, records):
        self._records, self._loads = records, 0

    async def start(self, setup, url):
        async def get_products(user_id: int):
            self._loads += 1
            return values.products(user_id, self._records)

        self._adapter = await open_adapter(setup, url)
        self._get = self._adapter.cached(get_products)

    async def fill(self, ids):
        for user_id in ids:
            await self._get(user_id)
        await self._adapter.drain()
        loads = self._loads
        require(await self._get(ids[0]) == values.products(ids[0], self._records), "gave a wrong answer")
        require(self._loads == loads, "did not store what it loaded")


SPACE_ROWS = (
    SpaceRow("space-2k", "Records, 2.4 kB as JSON", records=7, keys=1000),
    SpaceRow("space-50k", "Records, 50 kB as JSON", records=145, keys=100),
)
