"""How a running process answers the command's questions. Nothing runs here until one is asked."""

import os
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from msgspec import Raw, Struct, msgpack

from asyncguard._codec.outline import layouts
from asyncguard._core.engine import Engine
from asyncguard._tokens import new_token

STATS, CLASSES = "stats", "classes"

# Two containers can have the same host name and process id. The children of a fork differ in the latter.
_INTERPRETER = new_token()

Tell: TypeAlias = Callable[[Engine, Sequence[str]], object]

_TOPICS: dict[str, Tell] = {
    STATS: lambda engine, _: engine.stats(),
    CLASSES: lambda _, fingerprints: layouts(fingerprints),
}


def add_topic(topic: str, tell: Tell) -> None:
    """For the middleware, which a process that serves no pages never imports."""
    _TOPICS[topic] = tell


class Answer(Struct):
    """Each of a cache's event loops gives one. Releases share this form, so only add to it."""

    process: str  # unique in the fleet
    name: str  # "host:pid"
    cache: int  # unique in the process
    body: Raw


class RollCall(NamedTuple):
    answers: list[Answer]
    silent: int | None  # the listeners that gave none, if the server counts them


class Respondent:
    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.ref(engine)  # a connection must not keep its cache alive

    def answer(self, topic: str, names: Sequence[str]) -> Answer:
        """Its body is nil for a topic of a later release."""
        engine, tell, pid = self._engine(), _TOPICS.get(topic), os.getpid()
        body = msgpack.encode(None if engine is None or tell is None else tell(engine, names))
        return Answer(f"{_INTERPRETER}:{pid}", f"{socket.gethostname()}:{pid}", id(engine), Raw(body))
