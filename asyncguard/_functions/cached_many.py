"""`@cache.cached_many`."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from itertools import compress, repeat
from operator import is_
from typing import Any

from asyncguard._core.batch import BatchRead
from asyncguard._core.bundle import Bundle
from asyncguard._core.commit import refuse
from asyncguard._core.context.choices import Choices
from asyncguard._core.limits.throttle import USED
from asyncguard._core.load import Load
from asyncguard._core.request import READ, Found, Request
from asyncguard._core.scheduling import together
from asyncguard._core.stats.records import Unstored
from asyncguard._core.store import Change, Member
from asyncguard._core.tags import Tags
from asyncguard._functions.detach import LoadStopped, run_detached, should_detach
from asyncguard._functions.effects import Effects
from asyncguard._functions.entries import Entries
from asyncguard._functions.loader import Args, Kwargs, Loader, run_async, run_blocking
from asyncguard._functions.verified import verified, verified_blocking
from asyncguard._keys import BatchKeyPlan
from asyncguard._keys.ids import likeness
from asyncguard._sync.bridge import Blocked, run_engine
from asyncguard._sync.portal import PORTAL
from asyncguard._verify.check import is_chosen


class CachedBatch(Entries):
    def __init__(self, func: Callable[..., Any], plan: BatchKeyPlan, loader: Loader) -> None:
        super().__init__(func, plan.single, loader)
        self.batch_plan = plan

    def wrapper(self) -> Callable[..., Any]:
        return self._wrapper(unverified=self._wrapper(None))

    def _wrapper(self, unverified: Callable[..., Any] | None) -> Callable[..., Any]:
        # joblib sends these to a worker with all that they name, so they must name no loader or portal.
        async def cached(*args: Any, **kwargs: Any) -> Any:
            engine, loader, choices = self.engine, self.loader, self.join(args, kwargs)
            call = _Call(self, args, kwargs)
            if not loader.is_in_use(choices) and not await loader.is_in_use_after_asking(choices):
                loader.count_bypass(choices, len(ids := list(call.id_by_key().values())))
                return call.result_of(await call.pass_to(self.func, ids) if ids else {})
            if engine.partitions_or_verifies and unverified and is_chosen(engine, self.policy):
                return await verified(loader, call, partial(call.pass_to, unverified))
            read = call.begin_read(choices, lambda key: None)
            try:
                while not read.is_complete and (run := await call.advance(read)):
                    is_detached = self.plan.takes_only_values and should_detach(engine, run, call.arguments())
                    await (run_detached(engine, run) if is_detached else run_async(run))
            except LoadStopped:
                return await call.pass_to(cached)
            finally:
                read.close()
            return _present(call.ids, read.values())

        def cached_blocking(*args: Any, **kwargs: Any) -> Any:
            engine, loader, choices = self.engine, self.loader, self.join(args, kwargs)
            call = _Call(self, args, kwargs)
            if not loader.is_in_use(choices) and not loader.is_in_use_after_asking_blocking(choices):
                loader.count_bypass(choices, len(ids := list(call.id_by_key().values())))
                return call.result_of(
                    loader.call_uncached_blocking(call.pass_to, self.func, ids) if ids else {}
                )
            if engine.partitions_or_verifies and unverified and is_chosen(engine, self.policy):
                return verified_blocking(loader, call, partial(call.pass_to, unverified))
            read = call.begin_read(choices, partial(Blocked().patience, engine.reader, self.policy))
            if not read.is_complete:
                self._complete_blocking(call, read)
            return _present(call.ids, read.values())

        return cached if self.is_async else cached_blocking

    def _complete_blocking(self, call: "_Call", read: BatchRead) -> None:
        try:
            while run := run_engine(self.engine, call.advance(read), _abandon):
                run_blocking(self.engine, run)
        finally:
            PORTAL.call_soon(read.close)

    def changes(self, args: Args, kwargs: Kwargs) -> list[Change]:
        spread = self.batch_plan.spread(args, kwargs)
        return [change for arguments in spread for change in Entries.changes(self, *arguments)]


class _Call:
    """One call, and the arguments that each of its ids would have in a call of its own."""

    def __init__(self, entries: CachedBatch, args: Args, kwargs: Kwargs) -> None:
        self.entries = entries
        self.ids = entries.batch_plan.ids(args, kwargs)  # once, as they may come from a generator
        self._args = args
        self._kwargs = kwargs

    def keys_of(self, ids: list[Any]) -> list[str]:
        keys = self.entries.batch_plan.keys(self._args, self._kwargs, ids)
        return [prefix + key for key in keys] if (prefix := self.entries.engine.prefix()) else keys

    def single(self, id: Any) -> tuple[Args, Kwargs]:
        return self.entries.batch_plan.with_id(self._args, self._kwargs, id)

    def arguments(self) -> tuple[Any, ...]:
        """All but the list of ids, of which the loader gets a copy."""
        args, kwargs = self.single(self.ids[0])
        return (args, *kwargs.values())

    def pass_to(self, func: Callable[..., Any], ids: list[Any] | None = None) -> Any:
        """Make the same call of another function, or for some of the ids."""
        ids = self.ids if ids is None else ids
        args, kwargs = self.entries.batch_plan.with_ids(self._args, self._kwargs, ids)
        return func(*args, **kwargs)

    # Through the cache.

    def begin_read(self, choices: Choices, alone_after: Callable[[str], float | None]) -> BatchRead:
        entries, ids, terms = self.entries, self.ids, None
        if entries.plan.variant_depends_on_id:
            terms = [entries.terms(*self.single(id), choices) for id in ids]
        elif ids and (entries.plan.key_and_variant or choices or entries.loader.chosen_terms):
            terms = [entries.terms(*self.single(ids[0]), choices)] * len(ids)
        return BatchRead(entries.engine.reader, entries.policy, self.keys_of(ids), terms, alone_after)

    async def advance(self, read: BatchRead) -> "_BatchRun | None":
        """The next call of the loader, if one is needed."""
        plan = self.entries.plan
        loads, bundles = await read.advance(
            self._tags if plan.tags else None, self._member if plan.member else None
        )
        return _BatchRun(self, read, loads, bundles) if loads else None

    def _tags(self, place: int) -> Tags:
        return self.entries.tags(*self.single(self.ids[place]))

    def _member(self, place: int) -> Member | None:
        return self.entries.member(*self.single(self.ids[place]))

    # Past the cache: as that is not in use, or to verify its hits.

    def id_by_key(self) -> dict[str, Any]:
        first_ids: dict[str, Any] = {}
        for key, id in zip(self.keys_of(self.ids), self.ids, strict=True):
            first_ids.setdefault(key, id)
        return first_ids

    @property
    def requests(self) -> list[Request]:
        return [self.entries.request(key, *self.single(id), READ) for key, id in self.id_by_key().items()]

    def load(self, keys: list[str]) -> Any:
        return self.pass_to(self.entries.func, list(map(self.id_by_key().__getitem__, keys)))

    def values_in(self, result: Any) -> dict[str, Any]:
        return dict(zip(self.keys_of(list(result)), result.values(), strict=True))

    def result_of(self, loaded: Any) -> dict[Any, Any]:
        """What the cached function gives where the loader has returned this."""
        if not isinstance(loaded, Mapping):
            raise _not_a_dict(self.entries.loader, loaded)
        rows, _ = _match(self.ids, loaded, self.keys_of)
        return _present(self.ids, rows)


class _BatchRun:
    """One call of the loader, for the ids that have fallen to this caller."""

    def __init__(self, call: _Call, read: BatchRead, loads: list[Load], bundles: list[Bundle]) -> None:
        self.loads = loads  # it grows, as keys are split off the bundles
        self._bundles = bundles
        self._call = call
        self._answers = read.answers
        self._loader = call.entries.loader
        self._places = read.places_of(loads, bundles)
        self._ids = [call.ids[place] for place in self._places.values()]
        self.effects = Effects(self._loader.databases, call.entries.func, *call.single(call.ids[0]))

    def call(self) -> Any:
        return self._call.pass_to(self._call.entries.func, self._ids)

    async def commit(self, result: Any) -> None:
        try:
            if not isinstance(result, Mapping):
                return await self.fail(_not_a_dict(self._loader, result))
            rows, unsure = _match(self._ids, result, self._call.keys_of)
            values = dict(zip(self._places, rows, strict=True))
            self._answers.update(values)
            # An invalidation of the row's own id would not find an entry under the one that was asked for.
            for key in compress(self._places, unsure):
                del values[key]
            await self._store(values)
        finally:
            self.abandon()

    async def _store(self, values: dict[str, Any]) -> None:
        """End each load. Those with no value are refused."""
        call, loader, errors = self._call, self._loader, list[Exception]()

        async def commit(load: Load) -> None:
            key = load.request.home
            try:
                if key in values:
                    arguments = call.single(call.ids[self._places[key]])
                    self._answers[key] = await loader.commit(load, values[key], *arguments, self.effects)
                else:
                    await refuse(load, Unstored.OTHER_ID, None)
            except Exception as error:  # from `ttl` or a tag, which is no reason to lose the other rows
                errors.append(error)

        async def commit_part(part: Bundle | list[Load]) -> None:
            await (
                together(part, commit) if isinstance(part, list) else part.commit(plain, loader.lifetimes.of)
            )

        self.loads[0].stop(USED, "loaded")
        read = self.loads[0].dependencies
        if read.needs_sealing:  # once, as all the loads share the result
            await read.seal()
        plain = values if read.is_empty and not self.effects.obstacle() else {}
        early = self.loads[:]
        parts: list[Bundle | list[Load]] = [early, *self._bundles]
        await together(parts, commit_part, steps_per_turn=1)
        await together(self.loads[len(early) :], commit)
        if errors:
            raise errors[0]

    async def fail(self, error: Exception) -> None:
        """Raise the error, unless every id has an older value that may hide it."""
        formers: dict[Load, Found | None] = {}
        hide, first = self._loader.hide, self.loads[0]
        try:
            await together(self._bundles, _split_up, steps_per_turn=1)
            await together(self.loads, lambda load: hide(load, error, log=load is first), formers.__setitem__)
        finally:
            self.abandon()
        for load, former in formers.items():
            if former is None:
                raise error
            self._answers[load.request.home] = former.value

    def answer(self, values: list[Any]) -> None:
        for load, value in zip(self.loads, values, strict=True):
            self._answers[load.request.home] = value

    def abandon(self) -> None:
        for load in self.loads:
            load.abandon()
        for bundle in self._bundles:
            bundle.abandon()


def _match(
    ids: list[Any], result: Mapping[Any, Any], keys_of: Callable[[list[Any]], list[str]]
) -> tuple[list[Any], Iterable[bool]]:
    """Gives each id's row in a loader's result, and whether that may have been answered under another id."""
    rows = list(result.values())
    if len(rows) == len(ids) and all(map(is_, result, ids)) and not any(map(is_, rows, repeat(None))):
        return rows, ()
    # By key, so that a row under 42 answers a request for "42". Both sides are keyed anew, as the loader
    # may have changed another argument.
    asked, answered = keys_of(ids), keys_of(list(result))
    unsure = _unsure(dict(zip(asked, ids, strict=True)), result, answered)
    by_key = dict(zip(answered, rows, strict=True)) | unsure
    return list(map(by_key.get, asked)), map(unsure.__contains__, asked)


def _unsure(asked: dict[str, Any], result: Mapping[Any, Any], answered: list[str]) -> dict[str, Any]:
    """The keys that may have been answered under another id, each with its row if that is clear.

    `asked` gives each key's id, and `answered` has the key of each item of the result.
    """
    present = [row is not None for row in result.values()]
    if not any(present) or not (missing := asked.keys() - compress(answered, present)):
        return {}
    wanted = {key: likeness(asked[key]) for key in missing}
    alike: dict[Hashable, list[Any]] = {}
    strays = set()
    for key, (id, row) in compress(zip(answered, result.items(), strict=True), present):
        # With "ann" asked for as well, its row says nothing sure about "Ann".
        alike.setdefault(like := likeness(id), []).append(None if key in asked else row)
        if key not in asked:
            strays.add(like)
    strays.difference_update(wanted.values())
    return {
        key: found[0] if len(found) == 1 else None
        for key, like in wanted.items()
        if (found := alike.get(like, [])) or strays
    }


def _present(ids: list[Any], rows: Iterable[Any]) -> dict[Any, Any]:
    return {id: row for id, row in zip(ids, rows, strict=True) if row is not None}


def _not_a_dict(loader: Loader, result: object) -> TypeError:
    return TypeError(
        f"{loader.policy.name} must return a dict from id to value, not a {type(result).__name__}"
    )


async def _split_up(bundle: Bundle) -> None:
    bundle.split_off(bundle.keys)


def _abandon(run: _BatchRun | None) -> None:
    if run is not None:
        run.abandon()
