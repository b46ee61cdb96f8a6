"""The only module of these tests that constructs the core's objects or calls them.

A test is one interleaving, written top to bottom. After each step, every task runs until it has to wait
for the test: for an answer of the store, for the result of its loader, or for time to pass.
"""

import asyncio
import contextlib
import contextvars
from types import SimpleNamespace

from asyncguard._core.batch import BatchRead
from asyncguard._core.commit import commit
from asyncguard._core.engine import Engine
from asyncguard._core.entry import Entry
from asyncguard._core.lifetimes import Clock, LifetimeRule
from asyncguard._core.memory.tier import Memory
from asyncguard._core.policy import Policy
from asyncguard._core.request import REFRESH, Found, Request
from asyncguard._core.scheduling import together
from asyncguard._core.store import Verdict
from asyncguard._options import CacheOptions, LoadOptions
from asyncguard._tokens import new_token, tick
from tests.core.scripted.store import ScriptedStore
from tests.core.scripted.virtual_time import VirtualLoop


class Caller:
    """One call. Its loader runs until the test says what it returns or raises."""

    def __init__(self, core):
        self._core = core
        self._result = None
        self.loads = []  # of its loader's latest run
        self.task = self.lock = None

    @property
    def is_loading(self):
        return self._result is not None and not self._result.done()

    @property
    def is_waiting(self):
        return not self.is_loading and not self.task.done()

    @property
    def keys(self):
        return [load.request.key for load in self.loads]

    @property
    def state(self):
        return self.loads[0].state.name

    @property
    def value(self):
        return self.task.result()

    @property
    def error(self):
        return self.task.exception()

    def returns(self, value, *, late_tags=()):
        self._result.set_result((value, late_tags))
        self._core.run()

    def raises(self, error):
        self._result.set_exception(error)
        self._core.run()

    def cancel(self):
        self.task.cancel()
        self._core.run()

    async def run_loader(self, loads):
        self.loads, self._result = loads, asyncio.get_running_loop().create_future()
        with loads[0]:
            self.context = contextvars.copy_context()
            return await self._result


class Core:
    """One function of one cache. Other keywords are the function's options."""

    def __init__(
        self, time, *, memory=True, settle=0, max_size=1000, skips_looks=False, waits=True, **options
    ):
        self.time = time
        self.store = ScriptedStore()
        self._loops, self._callers, self._faults, self._is_paused = [], [], [], False
        self.loop = self.new_loop()
        clock = Clock()
        clock.offset = 0
        self._engine = Engine(self)
        cache_options = CacheOptions(settle=settle, max_size=max_size)
        self._engine.use(cache_options, Memory(1 << 20 if memory else 0, 5), self.store, clock)
        load_options = LoadOptions(**{"ttl": 60, "jitter": 0, **options})
        self._lifetimes = LifetimeRule(load_options)
        self._policy = self._engine.register(Policy.of("f", load_options))
        self._waits = waits  # for the reply to a commit
        if not skips_looks:
            self._policy.misses = SimpleNamespace(are_likely=False, score=0, note_miss=lambda: None)

    # Time

    def new_loop(self):
        """As of another thread. Only the test runs it."""
        self._loops.append(loop := VirtualLoop(self.time))
        loop.set_exception_handler(lambda loop, context: self._faults.append(context))
        return loop

    def run(self, seconds=0):
        if not self._is_paused:
            self.loop.run_for(seconds)

    @contextlib.contextmanager
    def at_once(self):
        """No task runs between the steps inside."""
        self._is_paused = True
        yield
        self._is_paused = False
        self.run()

    def close(self):
        for loop in self._loops:
            loop.is_blocked = False
            for task in asyncio.all_tasks(loop):
                task.cancel()
            loop.run_for(0)
            loop.close()
        assert not self._faults, self._faults

    # Callers

    def call(self, key="k", *, tags=(), patience=None, inside=None, loop=None):
        """`inside` is the caller whose loader makes this call."""

        async def get(caller):
            all_tags = self._policy.tags + self._engine.tags(tags)
            request = Request(self._policy, key, all_tags, None, tick(), self._policy.terms)
            result = await self._engine.reader.get(request, patience)
            return result.value if isinstance(result, Found) else await self._load(caller, result)

        return self._start(get, loop, inside and inside.context.copy())

    def refresh(self, key="k"):
        async def refresh(caller):
            request = Request(self._policy, key, self._policy.tags, None, tick(), self._policy.terms, REFRESH)
            return await self._load(caller, await self._engine.reader.refresh(request))

        return self._start(refresh)

    def batch(self, *keys):
        """Its loader returns a dict by key, and its value is a list."""

        async def get_many(caller):
            read = BatchRead(self._engine.reader, self._policy, list(keys), None, lambda key: None)

            async def store(load):
                read.answers[load.request.home] = value = rows.get(load.request.key)
                await commit(load, value, self._lifetimes.of(value))

            try:
                while loads := (await read.advance(None, None))[0]:
                    try:
                        rows, _ = await caller.run_loader(loads)
                        await together(loads, store)
                    finally:
                        for load in loads:
                            load.abandon()
            finally:
                read.close()
            return read.values()

        return self._start(get_many)

    def invalidate(self, key="k", *, tag=None):
        """In this process. The store acknowledges it, and its fences still say what the test says."""
        engine = self._engine
        if tag is None:
            self._start(lambda _: engine.tiers.change([self._policy.invalidation(key)]))
        else:
            self._start(lambda _: engine.invalidate_tags(engine.tags([tag])))
        self.answer("send", True)

    def _start(self, work, loop=None, context=None):
        self._callers.append(caller := Caller(self))
        caller.task = (loop or self.loop).create_task(work(caller), context=context)
        self.run()
        return caller

    async def _load(self, caller, load):
        try:
            value, late_tags = await caller.run_loader([load])
        except Exception as error:
            if (former := await load.fail(error)) is None:
                raise
            return former.value
        except BaseException:
            load.abandon()
            raise
        await commit(load, value, self._lifetimes.of(value), self._engine.tags(late_tags), waits=self._waits)
        return value

    # The store

    @property
    def asked(self):
        """The open questions, such as "look k"."""
        return [f"{question.kind} {question.key}" for question in self.store.questions]

    def question(self, kind, key=None):
        """The oldest open one of its kind."""
        found = [one for one in self.store.questions if one.kind == kind and key in (None, one.key)]
        assert found, f"nobody asks {kind} {key or ''}, only {self.asked}"
        return found[0]

    def answer(self, kind, reply=None, key=None):
        question = self.question(kind, key)
        question.reply.set_result(reply)
        self.run()
        return question

    def grant(self, caller, key=None, *, unshared=None):
        """Give it the lock. With a verdict for `unshared`, the fence asks no questions."""
        question = self.question("acquire", key)
        caller.lock = question.lock
        caller.lock.verdict = unshared or Verdict.CURRENT
        self.answer("acquire", None, key)
        return caller

    def entry(self, value, *, fresh=60, stale=0, if_error=0, version=""):
        """Each lifetime is in seconds from now."""
        now, payload = self.time(), self._policy.codec.encode(value, "k")
        stale = max(fresh, stale)
        if_error = max(stale, if_error)
        times = [now + seconds for seconds in (fresh, fresh, stale, if_error, if_error)]
        return Entry(new_token(), version, False, now - 100, *times, self._policy.tags, b"", payload)

    # Common runs of steps

    def miss(self, key="k", *, found=None, **options):
        caller = self.call(key, **options)
        self.answer("look", found, key)
        return caller

    def loading(self, key="k", *, unshared=None, **options):
        caller = self.grant(self.miss(key, **options), key, unshared=unshared)
        assert caller.is_loading
        return caller

    def commit(self, caller, value, verdict=Verdict.CURRENT):
        caller.returns(value)
        return self.answer("commit", verdict)

    # What is left

    @property
    def stats(self):
        return self._engine.stats().loaders["f"]

    def in_memory(self, key="k"):
        copy = self._engine.memory.get(key)
        return None if copy is None else self._policy.decode(copy.entry, key)

    def assert_at_rest(self):
        """No caller, question, flight or renewal is left, and exactly `max_loads` loads can begin."""
        assert all(caller.task.done() for caller in self._callers)
        assert not self.asked
        assert not self._engine.reader.flights
        renewals = [len(lock.renewals) for lock in self.store.locks]
        self.run(100)
        assert [len(lock.renewals) for lock in self.store.locks] == renewals
        room = self._policy.options.max_loads
        for number in range(room + 1):
            self.miss(f"probe{number}")
        assert self.asked == [f"acquire probe{number}" for number in range(room)]
