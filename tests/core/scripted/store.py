"""A store that knows nothing: each question waits until the test answers it."""

import asyncio
import math
from types import SimpleNamespace

from asyncguard._core.store import Health, Piece, Verdict
from asyncguard._tokens import tick


class ScriptedStore:
    data_position = b""
    is_crowded = False

    def __init__(self):
        self._questions = []
        self.locks = []

    @property
    def questions(self):
        """Those that somebody still waits for, oldest first."""
        return [question for question in self._questions if not question.reply.done()]

    def ask(self, kind, key, **details):
        reply = asyncio.get_running_loop().create_future()
        self._questions.append(SimpleNamespace(kind=kind, key=key, reply=reply, **details))
        return reply

    def look(self, key, tags, member):
        return self.ask("look", key)

    async def read_many(self, keys, tags):
        since = tick()
        yield Piece(slice(0, len(keys)), await self.ask("read_many", None, keys=keys), since)

    def pin(self, entries):
        (pins := asyncio.get_running_loop().create_future()).set_result([b"pin"] * len(entries))
        return pins

    def claim(self):
        return None

    def lock(self, key):
        self.locks.append(ScriptedLock(self, key))
        return self.locks[-1]

    async def send(self, changes):
        return await self.ask("send", changes[0].name, changes=changes)

    async def is_kept_warm(self, key):
        return await self.ask("is_kept_warm", key)

    def health(self):
        return Health("up")


class ScriptedLock:
    """Its successor in a flight is the same object, with another fence."""

    tokens = b"tokens"
    shard = None
    settles_at = tags_settle_at = math.inf
    has_committed = False
    verdict = Verdict.CURRENT

    def __init__(self, store, key):
        self._store = store
        self._key = key
        self.is_released = False
        self.is_resting = False
        self.renewals = []  # the lock_ttl of each

    async def acquire(self, mode, seen, ttl, tags, expects_more_tags):
        return await self._store.ask("acquire", self._key, lock=self, mode=mode, seen=seen, ttl=ttl)

    async def wait(self, seconds):
        await self._store.ask("wait", self._key, seconds=seconds)

    def renew(self, lock_ttl, if_outdated):
        self.renewals.append(lock_ttl)
        self.if_outdated = if_outdated

    async def add_tags(self, tags):
        await self._store.ask("add_tags", self._key, tags=tags)

    def commit(self, entry, on_verdict, announce, waits):
        if self.verdict in (Verdict.AWAY, Verdict.LOCAL):  # it has no fence to ask
            return on_verdict(self.verdict)

        def on_reply(reply):
            self.verdict, self.has_committed = reply.result(), reply.result() is not Verdict.AWAY
            on_verdict(self.verdict)

        reply = self._store.ask("commit", self._key, entry=entry, announce=announce)
        reply.add_done_callback(on_reply)
        return asyncio.shield(reply) if waits else None

    def release(self, *, rest=0, has_failed=False):
        self.is_released, self.is_resting = True, rest

    def passed_on(self):
        return self
