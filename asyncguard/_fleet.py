"""What the command learns of a running system: its servers, and the answers of its processes.

`_cli` asks, and `_redis/survey.py` carries the questions. No cached call comes this way.
"""

import os
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from msgspec import Raw, Struct, msgpack

from asyncguard._codec.outline import layouts
from asyncguard._core.engine import Engine
from asyncguard._secrets import SHAPES
from asyncguard._tokens import new_token

STATS, CLASSES, SECRETS = "stats", "classes", "secrets"

# Two containers can have the same host name and process id. The children of a fork differ in the latter.
_INTERPRETER = new_token()

Tell: TypeAlias = Callable[[Engine, Sequence[str]], object]

_TOPICS: dict[str, Tell] = {
    STATS: lambda engine, _: engine.stats(),
    CLASSES: lambda _, fingerprints: layouts(fingerprints),
    # The command asks itself too, and has no functions.
    SECRETS: lambda engine, _: {new_token(): list(SHAPES)} if engine.stats().loaders else {},
}


def add_topic(topic: str, tell: Tell) -> None:
    """For the middleware, which a process that serves no pages never imports."""
    _TOPICS[topic] = tell


class Server(NamedTuple):
    """None stands for what the server will not tell."""

    name: str
    version: str | None
    latency: float | None  # the median round trip, in seconds
    eviction_policy: str | None
    used_bytes: int | None
    most_bytes: int | None  # 0 is no limit
    needs_full_coverage: bool | None  # on a cluster


class Answer(Struct):
    """Each of a cache's event loops gives one. Releases share this form, so only add to it."""

    process: str  # unique in the fleet
    name: str  # "host:pid"
    cache: int  # unique in the process
    body: Raw


class Answers(NamedTuple):
    heard: list[Answer]
    silent: int | None  # the listeners that gave none, if the server counts them


class Responder:
    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.ref(engine)  # a connection must not keep its cache alive

    def answer(self, topic: str, names: Sequence[str]) -> Answer:
        """Its body is nil for a topic of a later release."""
        engine, tell, pid = self._engine(), _TOPICS.get(topic), os.getpid()
        body = msgpack.encode(None if engine is None or tell is None else tell(engine, names))
        return Answer(f"{_INTERPRETER}:{pid}", f"{socket.gethostname()}:{pid}", id(engine), Raw(body))
