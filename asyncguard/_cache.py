"""`Cache`: the one object that an application makes."""

import dataclasses
import enum
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, asynccontextmanager
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, cast, overload
from weakref import WeakSet

from asyncguard._backend import Backend
from asyncguard._bloom.filter import Filter
from asyncguard._bloom.public import BloomFilter, Id
from asyncguard._bloom.scan import Source
from asyncguard._core.context.nesting import bypassing
from asyncguard._core.stats.records import Stats
from asyncguard._core.tags import EVERYTHING
from asyncguard._functions.decorate import Decorators
from asyncguard._functions.get_and_set import GetAndSet
from asyncguard._functions.get_or_load import GetOrLoad
from asyncguard._functions.types import BatchDecorator, Decorator, Later, LoadKeywords
from asyncguard._invalidation import invalidate_key, invalidate_path, invalidate_tags
from asyncguard._options import CacheOptions, Duration, LoadOptions, Ttl, known, shows_options
from asyncguard._redis.client.address import Location
from asyncguard._redis.client.late_address import address_or_late
from asyncguard._sync.bridge import Blocking
from asyncguard._tokens import new_token

if TYPE_CHECKING:  # Scripts and workers need not pay for importing the HTTP front.
    from starlette.responses import Response
    from starlette.types import ASGIApp

    from asyncguard._http.rule import Page

T = TypeVar("T")
Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


class _Omitted(enum.Enum):
    OMITTED = enum.auto()

    def __repr__(self) -> str:
        return "<omitted>"


class CacheKeywords(TypedDict, total=False):
    """The types that users may give for `CacheOptions`."""

    namespace: str
    memory_bytes: int
    memory_ttl: Duration
    settle: Duration
    redis_timeout: Duration
    max_size: int
    compress: bool
    partition: Callable[[], Any] | None
    tenants: bool
    enabled: bool
    max_loads: int | None
    max_wait: Duration | None
    verify: float


class Cache:
    """A cache on Redis or, with no argument, in this process alone.

    It may be made at import time, and needs no start call. Every invalidation returns True once Redis
    has it, and False if it is queued because Redis is away. A duration is seconds or a `timedelta`.

    Args:
        redis: A URL such as `"redis://localhost:6379/0"`, or a `redis.asyncio` client whose settings
            are copied. Or a function that gives one, such as `lambda: settings.redis_url`, which is called
            on first use: by a cached call, an invalidation, a filter's method or the lifespan, and never
            by importing, decorating or the test fixtures. Its first good answer is kept, in the child of
            a fork too. If it raises or gives a wrong URL, that use raises and the next one asks again.
            `None` and `""` are errors.
        namespace: The prefix of its keys in Redis. Default: "asyncguard".
        memory_bytes: The room for entries in this process's memory; 0 keeps none. Default: 64 MiB.
        memory_ttl: The longest that a process serves its copy after a lost message or a flush. With no
            Redis, the longest that a worker misses another's write. Default: 5.
        settle: A value that is loaded this soon after an invalidation lasts only until then, which
            heals a late commit or a lagging replica. Default: 5.
        redis_timeout: The silence after which Redis counts as away. Default: 0.5.
        max_size: A value of more bytes is returned, but not stored. Default: 8 MiB.
        compress: Values and pages of over 1 kB are compressed in Redis. Default: True.
        partition: A function, such as `current_tenant.get`, whose value is part of every key and tag.
            Default: None.
        tenants: False says that no database session's settings or listeners choose whose rows it sees,
            as with soft deletes or an audit setting. Calls with such sessions are then cached, and share
            their values. Default: True.
        enabled: False calls the loaders directly, and still sends invalidations. Default: True.
        max_loads: Loads at once in this process, over all functions and all rules with a `ttl` or a
            `max_loads`. Default: None, no limit.
        max_wait: The `max_wait` of each function and rule that has none of its own. Default: None.
        verify: This share of hits, such as 0.01, is loaded again and compared. A value that is outdated
            is logged, counted and invalidated. Default: 0.

    Attributes:
        sync: The same methods for callers that cannot await.
    """

    @shows_options(CacheOptions, CacheKeywords)
    def __init__(
        self,
        redis: Location | Callable[[], Location | None] | _Omitted = _Omitted.OMITTED,
        **options: Unpack[CacheKeywords],
    ) -> None:
        checked = CacheOptions(**known(CacheOptions, "Cache", options))
        self._backend = Backend(None if redis is _Omitted.OMITTED else address_or_late(redis), checked)
        self._engine = self._backend.engine
        self._decorators = self._new_decorators()
        self._get_or_load = GetOrLoad(self._engine, self._backend.databases)
        self._values = GetAndSet(self._engine, self._backend.databases)
        self._pages: WeakSet[Page] = WeakSet()
        self._loaders: WeakSet[Any] = WeakSet()  # A route that holds one of these goes around its cache.
        self._context = copy_context()  # What is set by now describes no visitor of a page.
        self._redis, self._id = redis, new_token()
        self.sync = BlockingCache(self)

    def _new_decorators(self) -> Decorators:
        return Decorators(self._engine, self._backend.databases, self._backend, self._new_decorators)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is sent a cache, as by joblib, makes one with the same address and options."""
        if self._engine.origin.mark or self._backend.filters:
            raise TypeError(
                "a cache with a filter or a watched database cannot be sent to another process:"
                " define it and its functions in a module that the worker imports"
            )
        _SENT[self._id] = self
        options = self._backend.options
        keywords = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
        return _received, (self._id, self._redis, keywords)

    def __repr__(self) -> str:
        address = self._backend.address
        where = "in this process" if address is None else f"on Redis at {address}"
        return f"<asyncguard.Cache {self._backend.options.namespace!r} {where}>"

    def configure(
        self,
        redis: Location | Callable[[], Location | None] | _Omitted = _Omitted.OMITTED,
        **options: Unpack[CacheKeywords],
    ) -> None:
        """Change the options of `Cache` that are given, keep the others, and drop the copies in memory.

        Use it where the address has to be awaited. Every process must then call it, scripts and workers too.

        A cache with a `namespace` and no address may be waiting for this call. So it keeps its
        invalidations and filter additions, sends them once it is configured, and otherwise logs them at exit.
        Before its first cached call an invalidation gives False, as it can drop nothing, and that log line
        is an error. Afterwards it gives True, as it drops this process's entry, and the line is a warning.
        With no `namespace`, or under the test fixtures, it is simply a cache in one process.
        """
        backend = self._backend
        checked = dataclasses.replace(backend.options, **known(CacheOptions, "Cache", options))
        if redis is _Omitted.OMITTED:
            backend.reconfigure(backend.address, checked)
        else:
            backend.reconfigure(address_or_late(redis), checked)
            self._redis = redis
        self._id = new_token()

    async def __aenter__(self) -> Self:
        """Begin to connect, and start the background work."""
        await self._engine.open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """Stop the background work, send what is queued, and close the connections."""
        from anyio import CancelScope

        with CancelScope(shield=True):
            await self._engine.close()

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For `Starlette(lifespan=...)`: runs the background work, and closes cleanly.

        In a lifespan of your own, write `async with cache:` around the `yield`. Leaving it cancels the
        background loads and waits for them, for up to 5 s if one is in a thread. So enter it after the
        pools that loaders use, as in `async with pool, cache:`.
        """
        if app is not None:
            from asyncguard._http.middleware import check_app

            check_app(app, self)
        async with self:
            yield

    @shows_options(LoadOptions, LoadKeywords)
    def cached(
        self,
        *,
        ttl: Ttl,
        key: str | None = None,
        ignore: str | Iterable[str] = (),
        tags: str | Iterable[str] = (),
        member: str | None = None,
        **options: Unpack[LoadKeywords],
    ) -> Decorator:
        """Cache a function, async or plain. Callers that miss a key together cause one load.

        A duration is seconds or a `timedelta`, up to 100 years. A wrong option fails where it is written.

        Args:
            ttl: The longest that a value is served. A shorter number applies at once to what is stored.
                It may be a function of the value, which never sees None. 0 means do not store.
            key: A template such as `"user:{user_id}"`. Default: the function's name and arguments.
            ignore: Parameters that do not affect the result, such as `"db"`. Default: none.
            tags: Templates for `invalidate_tags`, such as `"owner:{result.owner_id}"`. Default: none.
            member: A template for the id to look up in `bloom`. Default: the key's one field.
            null_ttl: The longest that None is served. `0`, `""`, `[]` and `False` are ordinary values.
                Default: 300, and at most a fixed `ttl`.
            jitter: Each lifetime is shortened by a random share up to this. Default: 0.1.
            bloom: A filter from `Cache.bloom`. An id that it rejects gives None. Default: None.
            not_found: An exception that stands for None, such as `HTTPException(404)`. It is matched by
                type and status, and each caller gets a copy of the one given here. Default: None.
            lock_ttl: How long a dead process can hold a lock. A live one renews it. Default: 5.
            takeover: How long a load may run before one waiter starts another. The first is not
                cancelled, but no longer counts under `max_loads`. Default: 30.
            max_loads: The most loads of this function at once in a process. The rest queue. Fewer run
                while loads hang or outlast their callers. Default: 100.
            max_wait: After this long in the queue, or waiting for another caller's load, a call raises
                `Overloaded`, or gets a stale value if it may. Default: None, the cache's.
            stale_while_revalidate: Serve an expired value this much longer while one reload runs.
                Default: 0.
            stale_if_error: Serve an expired value this much longer if its load raises, hangs or
                has to queue. It hides no exception that has a 4xx status, or whose `response` has.
                Default: 0.
            version: Each version has its own value under the same key, and one invalidation drops them
                all. Default: None, a digest of the function's code and of the immutable defaults of its
                ignored arguments. So an edit to the function starts afresh, but not one to what it calls.
            track: A value goes when a cached call that its loader made is invalidated. With False it
                lives by its own `ttl` and tags alone. Default: True.
            copy: False hands all callers the same object, which they must not change. Default: True.
            codec: `SignedPickle(secret)` stores any object. Default: None, the built-in codec.
        """
        keys = {"key": key, "ignore": ignore, "tags": tags, "member": member}
        decorate = self._decorators.cached(LoadOptions.given("cached", ttl, options), keys)

        def decorator(target: Any) -> Any:
            if inspect.isfunction(target):
                self._loaders.add(target)
            return decorate(target)

        return cast("Decorator", decorator)

    def page(
        self,
        *,
        ttl: Duration | None = None,
        null_ttl: Duration | None = None,
        browser_ttl: Duration | None = None,
        vary: Iterable[str | ContextVar[Any]] = (),
        anyone: bool = False,
        query: Iterable[str] | None = None,
        ignore_query: Iterable[str] = (),
        store_if: "Callable[[Response], bool | Awaitable[bool]] | None" = None,
        invalidate_on: Iterable[str] | None = None,
        tags: Iterable[str] = (),
        bloom: BloomFilter | None = None,
        member: str | None = None,
        not_found: "ASGIApp | None" = None,
        stale_while_revalidate: Duration = 0,
        stale_if_error: Duration = 0,
        jitter: float = 0.1,
        lock_ttl: Duration = 5,
        takeover: Duration = 30,
        max_loads: int | None = None,
        max_wait: Duration | None = None,
        version: str | int | None = None,
        track: bool = True,
    ) -> Callable[[Endpoint], Endpoint]:
        """Cache the responses of a Starlette or FastAPI endpoint. The app needs a `CacheMiddleware`.

        It goes on a function or an `HTTPEndpoint`, above or below `@app.get`, and covers exactly its routes.
        The options are those of `Rule`. `tags` and `member` see the path's parameters, with their types.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        from asyncguard._http.rule import declaring

        return declaring(self._engine, options, self._pages.add)

    @shows_options(LoadOptions, LoadKeywords, without="not_found")
    def cached_many(
        self,
        *,
        key: str,
        ttl: Ttl,
        ignore: str | Iterable[str] = (),
        tags: str | Iterable[str] = (),
        member: str | None = None,
        **options: Unpack[LoadKeywords],
    ) -> BatchDecorator:
        """Cache, id by id, a function from a list of ids to a dict. It is called for the missing ones.

        The one field of `key` that is not a parameter stands for each id, as in `"user:{user_id}"` for
        `get_users(user_ids)`, and the one parameter that `key` leaves out holds the ids.

        The result:

        - It has the ids in the order asked for, each as the caller gave it. An id that comes twice, or as
          both `42` and `"42"` for `list[int]`, is loaded once. An empty list gives `{}` with no call.
        - An id that the function leaves out, or gives None for, is cached as absent and left out.
        - A row under another spelling of an id, such as `"ann"` for `"Ann"`, is returned under the id that
          was asked for, unless several rows fit or that spelling was asked for too. It is not stored, so
          normalise ids before the call to get hits.
        - Any other row that was not asked for is ignored. It may be the answer to an id that has no row,
          so that call stores no absence.
        - An error reaches this caller, and those in the process who wait for one of its ids.
        - An id that is invalidated during the load is returned but not stored. The others are stored.

        The options are those of `Cache.cached`, apart from `not_found`, and apply to each id:

        - `bloom` leaves a rejected id out. `tags` and a `ttl` function see one row at a time.
        - `max_loads` counts calls of the function. Under `max_wait`, the whole call raises `Overloaded` if
          any id is left with no value.
        - Under `stale_while_revalidate`, one caller reloads the stale ids along with its missing ones.
          `stale_if_error` hides an error only if every id of that call has an older value.

        It has `key`, `invalidate`, `inspect` and `clear`. For `refresh`, `keep_warm` and `refresh_from`,
        use a `cached` function with the same template.
        """
        keys = {"key": key, "ignore": ignore, "tags": tags, "member": member}
        checked = LoadOptions.given("cached_many", ttl, options)
        return cast("BatchDecorator", self._decorators.cached_many(checked, keys))

    def bloom(
        self,
        name: str,
        *,
        capacity: int,
        error_rate: float = 0.01,
        source: Source | None = None,
        rebuild_every: Duration = 3600,
        audit_every: Duration = 10,
    ) -> BloomFilter:
        """Make a Bloom filter of the ids that exist, to turn away lookups of all others.

        An id is an integer (NumPy's too), a `str` or a `UUID`. A bool, a float, None or a row is a
        `TypeError`. A filter is one Redis key of at most 2³² bits, which is 448 million ids at 1%. A rebuild
        needs room for two in Redis, and a replica receives up to 128 MiB of it as one command.

        Args:
            name: Tells it from this cache's other filters, in every process.
            capacity: The ids to make room for. With more, a build makes room for their number plus a quarter.
            error_rate: The share of absent ids that it lets through, from 1e-9 to 0.5. A million ids take
                1.2 MB at 0.01, and 2.4 MB at 0.0001. Default: 0.01.
            source: A function that gives every id: an async generator, or a coroutine or plain function
                that returns an iterable. A plain one runs in a worker thread, so it may block. Default:
                None; then the filter is whole only from a `rebuild(ids)` until Redis loses it.
            rebuild_every: The time between rebuilds, which drop deleted rows. Default: 3600.
            audit_every: This often, a process looks up one rejected id anyway, and prefers one that
                recurs. If it finds a row, it logs a warning, adds the id and rebuilds. Default: 10.
        """
        backend = self._backend
        if isinstance(name, str) and name in backend.filters:
            raise ValueError(
                f"this cache already has a filter named {name!r}: share it, or choose another name"
            )
        backend.filters[name] = Filter(
            self._engine, backend.bitmap, name, capacity, error_rate, source, rebuild_every, audit_every
        )
        return BloomFilter(backend.filters[name])

    @shows_options(LoadOptions, LoadKeywords)
    async def get_or_load(
        self,
        key: str,
        loader: Callable[[], Awaitable[T]],
        *,
        ttl: Ttl,
        tags: str | Iterable[str] = (),
        member: Id | None = None,
        **options: Unpack[LoadKeywords],
    ) -> T:
        """Give the value under `key`, from `await loader()` if need be.

        `key`, `tags` and `member` are literal, not templates. The other options are those of `Cache.cached`.
        All calls with the same `max_loads` share that limit.

        A key is any text that is not empty. One that holds whitespace, a brace or a control character, is
        too long, or ends in `%t`, is escaped and marked with a final `%t`.
        """
        value: T = await self._get_or_load.get(key, loader, ttl, tags, member, options)
        return value

    async def get(self, key: str, default: Any = None) -> Any:
        """Give the fresh value under `key`, or else `default`. It never loads, and waits for no load.

        It finds what `set` and `get_or_load` have stored. It gives `default` while Redis is away, inside
        `bypass()`, and in a transaction that has written. Inside a loader or a page, the value that is being
        loaded is dropped when this key is set, is invalidated or expires.
        """
        make = self._values.recall(key)
        return make() if make else await self._values.get(key, default)

    async def set(self, key: str, value: Any, *, ttl: Duration, tags: str | Iterable[str] = ()) -> bool:
        """Store a value under `key`, in place of what was there. True once it is stored.

        Loads of the key that are under way are not stored, and what was built on the key is dropped. The
        cache cannot know how old the value is: for one that is read from a database, use `get_or_load`.

        False means that the key was invalidated instead, or that a later `set` has overtaken this one. The
        former happens while Redis is away, inside `bypass()`, in a transaction that has written, and to a
        value beyond `max_size`. One of a type that cannot be stored raises `TypeError`, and changes nothing.
        """
        return await self._values.set(key, value, ttl, tags)

    async def invalidate(self, key: str, *, literal: bool = False) -> bool:
        """Drop the entry of `get_or_load(key, ...)`, or of a function whose template reads like `key`.

        The key may have its namespace, so one can be pasted from Redis. What `f.key(...)` gives always finds
        the entry. `"user:a b"` also drops what the template `user:{name}` makes of `"a b"`, provided that
        colons set the fields apart and no value holds one.

        There are no wildcards. A name with a `*`, a `{word}` or a `<word>` raises `ValueError`, unless that
        very name is in Redis or this process has loaded a value under it. It is invalidated all the same,
        as plain text, so Redis knows it for `settle` afterwards. Pass `literal=True` to skip the check
        where a name holds text from outside.
        """
        return await invalidate_key(self._engine, key, literal)

    async def invalidate_tags(self, *tags: str, literal: bool = False) -> bool:
        """Drop every entry that carries any of the tags, at the cost of one write each.

        What looks like a pattern and is not in use raises `ValueError`, unless `literal` is true.
        """
        return await invalidate_tags(self._engine, _checked_tags("invalidate_tags", tags), literal)

    def add_tags(self, *tags: str) -> None:
        """Inside a loader or a page, tag the value that is being loaded. Anywhere else it does nothing."""
        self._engine.add_tags(_checked_tags("add_tags", tags))

    def bypass(self) -> AbstractContextManager[None]:
        """Inside `with cache.bypass():`, calls neither read nor fill this cache. Invalidations go out.

        Inside a loader, a bypassed call is like a query of your own: the value does not depend on it. A
        task that starts inside the block stays bypassed, but a job such as `keep_warm` does not. A FastAPI
        dependency that yields inside the block must be an `async def`.
        """
        return bypassing(self._engine)

    async def invalidate_path(self, path: str, *, literal: bool = False) -> bool:
        """Drop all the stored responses of a path, for every host and query string.

        What looks like a pattern and is not in use raises `ValueError`, unless `literal` is true.
        """
        return await invalidate_path(self._engine, path, literal)

    async def clear(self) -> bool:
        """Drop every entry of this namespace, and no other key. A filter is open until it is rebuilt."""
        return await self._engine.invalidate_tags([EVERYTHING])

    def stats(self) -> Stats:
        """What this process has counted since it started."""
        return self._engine.stats()


_SENT: dict[str, Cache] = {}  # by id, so that a worker's tasks share one cache and its connections


def _received(id: str, redis: Any, options: dict[str, Any]) -> Cache:
    return _SENT.get(id) or _SENT.setdefault(id, Cache(redis, **options))


class BlockingCache(Blocking):
    """A cache's methods, for callers that cannot await."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache._engine, cache)
        self._cache = cache

    @overload
    def get_or_load(
        self,
        key: str,
        loader: Callable[[], Later[T]],
        *,
        ttl: Ttl,
        tags: str | Iterable[str] = (),
        member: Id | None = None,
        **options: Unpack[LoadKeywords],
    ) -> T: ...

    @overload
    def get_or_load(
        self,
        key: str,
        loader: Callable[[], T],
        *,
        ttl: Ttl,
        tags: str | Iterable[str] = (),
        member: Id | None = None,
        **options: Unpack[LoadKeywords],
    ) -> T: ...

    @shows_options(LoadOptions, LoadKeywords)
    def get_or_load(
        self,
        key: str,
        loader: Callable[[], Any],
        *,
        ttl: Ttl,
        tags: str | Iterable[str] = (),
        member: Id | None = None,
        **options: Unpack[LoadKeywords],
    ) -> Any:
        """Give the value under `key`, from `loader()` if need be. See `Cache.cached` for the options."""
        calls = self._cache._get_or_load
        if inspect.iscoroutinefunction(loader):
            return self._wait_for_loader(calls.get, key, loader, ttl, tags, member, options)
        return calls.get_blocking(key, loader, ttl, tags, member, options)

    def get(self, key: str, default: Any = None) -> Any:
        """Give the fresh value under `key`, or else `default`. It never loads."""
        make = self._cache._values.recall(key)
        return make() if make else self._cache._values.get_blocking(key, default)

    def set(self, key: str, value: Any, *, ttl: Duration, tags: str | Iterable[str] = ()) -> bool:
        """Store a value under `key`, in place of what was there. True once it is stored."""
        return self._wait(self._cache.set(key, value, ttl=ttl, tags=tags))

    def invalidate(self, key: str, *, literal: bool = False) -> bool:
        """Drop the entry of `get_or_load(key, ...)`, or of a function whose template reads like `key`.

        What looks like a pattern and is not in use raises `ValueError`, unless `literal` is true.
        """
        return self._wait(self._cache.invalidate(key, literal=literal))

    def invalidate_tags(self, *tags: str, literal: bool = False) -> bool:
        """Drop every entry that carries any of the tags, at the cost of one write each.

        What looks like a pattern and is not in use raises `ValueError`, unless `literal` is true.
        """
        return self._wait(self._cache.invalidate_tags(*tags, literal=literal))

    def invalidate_path(self, path: str, *, literal: bool = False) -> bool:
        """Drop all the stored responses of a path, for every host and query string.

        What looks like a pattern and is not in use raises `ValueError`, unless `literal` is true.
        """
        return self._wait(self._cache.invalidate_path(path, literal=literal))

    def clear(self) -> bool:
        """Drop every entry of this namespace, and no other key. A filter is open until it is rebuilt."""
        return self._wait(self._cache.clear())

    def stats(self) -> Stats:
        """What this process has counted since it started."""
        return self._cache.stats()


def _checked_tags(method: str, tags: tuple[str, ...]) -> tuple[str, ...]:
    for tag in tags:
        if not isinstance(tag, str):
            raise TypeError(f'a tag is a str, not a {type(tag).__name__}: write {method}("a", "b")')
    return tags
