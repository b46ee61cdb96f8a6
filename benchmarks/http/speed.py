"""Runs one row under wrk: each set-up has a server and a Redis of its own, and they take turns."""

import subprocess
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.results import Race, Role, interleave, require
from benchmarks.setups import Setup, Tier, check_tier, keys_read, select, with_other_checkout
from tests.support import RedisServer

from . import pages
from .adapters import SETUPS
from .server import server

CONNECTIONS = 32
URLS = 100  # More than the connections, so no request is saved by merging it with another.
SECONDS = 1  # The shortest run that wrk offers.


@dataclass(frozen=True)
class PageRow:
    name: str
    title: str
    path: str
    tier: Tier = Tier.MEMORY
    peer_tier: Tier | None = Tier.REDIS
    limit: Setup | None = None
    headers: dict[str, str] = field(default_factory=dict)
    hits: bool = True

    def run(self, effort):
        entrants = []
        with ExitStack() as cleanup:
            for setup in self._setups(effort):
                redis = cleanup.enter_context(RedisServer())
                app = cleanup.enter_context(server(setup, redis))
                rate = setup.new_rate()
                with rate.noting_failure():
                    for path in self._paths:
                        self._fetch(app, path)
                entrants.append((rate, partial(self._measure, app, redis, setup.tier)))
            interleave(entrants, effort.rounds)
        return Race(self.name, self.title, "requests/s", [rate for rate, _ in entrants])

    def _setups(self, effort):
        yield from with_other_checkout(select(SETUPS, self.tier, peers=False), effort)
        if self.limit:
            yield self.limit
        peers = select(SETUPS, self.peer_tier, peers=effort.peers)
        yield from (setup for setup in peers if setup.role is Role.PEER)

    @property
    def _paths(self):
        return [f"{self.path}?n={number}" for number in range(URLS)]

    def _fetch(self, app, path):
        reply = app.request(path, self.headers)
        require(reply.content == pages.PAGES[self.path], "sent a wrong page")
        return reply

    def _measure(self, app, redis, tier):
        reply = self._fetch(app, self._paths[0])
        calls_before, reads_before = app.calls(), keys_read(redis)
        requests, microseconds, size, errors = _wrk(app.url, self._paths, self.headers)
        calls = app.calls() - calls_before
        require(requests and not errors, "failed requests under load")
        require(size >= requests * reply.size, "sent short pages under load")
        if self.hits:
            require(calls == 0, "called the app on what should be a hit")
            check_tier(tier, hits=requests, reads=keys_read(redis) - reads_before)
        else:
            require(calls >= requests, "answered from the cache what it should pass on")
        return requests / microseconds * 1e6


def _wrk(url, paths, headers):
    script = Path(__file__).with_name("wrk.lua")
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}s", "-s", script]
    command += [f"-H{name}: {value}" for name, value in headers.items()]
    command += [url, "--", *paths]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    return map(int, output.splitlines()[-1].split())
