"""What the scorecard asks of a function cache."""

import inspect
from collections.abc import Callable
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from urllib.parse import urlsplit

from benchmarks.results import NotOffered

TTL = 3600
# In the drills, each peer gets the timeout that asyncguard has by default.
TIMEOUT_SECONDS = 0.5

TENANT = ContextVar("tenant")


@dataclass(frozen=True)
class Key:
    """One key in two forms: some libraries take a template, and others a function of the arguments."""

    template: str | None = None
    build: Callable[..., str] | None = None


USER_KEY = Key("user:{user_id}", lambda user_id: f"user:{user_id}")


def require_async(function):
    if not inspect.iscoroutinefunction(function):
        raise NotOffered


class BaseAdapter:
    ttl = TTL

    async def open(self, url, tier, **options):
        raise NotImplementedError

    def cached(self, function, key=None):
        raise NotImplementedError

    def shared(self, function):
        """Cache it for callers that promise not to change the value."""
        return self.cached(function)

    def cached_record(self, function, record_type):
        return self.cached(function)

    def tagged(self, function, key, tags):
        raise NotOffered

    def partitioned(self, function):
        """Cache it under `USER_KEY`, apart for each tenant."""
        return self.cached(function, Key(build=lambda user_id: f"{TENANT.get()}:user:{user_id}"))

    @contextmanager
    def tenant(self, name):
        token = TENANT.set(name)
        try:
            yield
        finally:
            TENANT.reset(token)

    def invalidator(self, cached):
        """Give `invalidate(user_id)` for a function that is cached under `USER_KEY`."""
        raise NotOffered

    def get_or_load(self, function):
        """Give `get(user_id)`, built on the library's call that takes a key and a loader."""
        raise NotOffered

    def get_and_set(self):
        """Give `get(key)` and `set(key, value)`."""
        raise NotOffered

    async def drain(self):
        """Wait for work that goes on after a call has returned."""

    def forget_copies(self):
        """Empty the memory tier, if this set-up has one."""

    def cached_many(self, function):
        raise NotOffered

    def filtered(self, function, capacity):
        """Give the function behind a Bloom filter at 1%, and `fill(source)` for that filter."""
        raise NotOffered


def host_and_port(url):
    """For libraries that take no URL. None of them speaks to a cluster."""
    parts = urlsplit(url)
    if parts.scheme != "redis":
        raise NotOffered
    return parts.hostname, parts.port
