"""Checked, never run. A line that ignores an error must have that error."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

from starlette.applications import Starlette

from asyncguard import (
    AsyncCached,
    AsyncCachedMany,
    Cache,
    CacheMiddleware,
    EntryInfo,
    Rule,
    Stats,
    SyncCached,
    SyncCachedMany,
)

cache = Cache("redis://localhost", memory_ttl=timedelta(seconds=1))
users = cache.bloom("users", capacity=10)
app = Starlette(lifespan=cache.lifespan)
app.add_middleware(CacheMiddleware, cache=cache, rules=[Rule("/", ttl=60)])


@cache.page(
    ttl=timedelta(minutes=1), tags=["item:{id}"], store_if=lambda response: response.status_code == 200
)
async def item_page(id: int) -> str:
    return str(id)


async def use_a_page() -> None:
    assert_type(await item_page(1), str)
    cache.page(ttl="60")  # type: ignore[arg-type]


@dataclass
class User:
    id: int


@cache.cached(ttl=60, bloom=users, member="{user_id}")
async def get_user(user_id: int, *, deep: bool = False) -> User | None: ...


@cache.cached(ttl=lambda user: 60)
def get_plain(user_id: int) -> User:
    return User(user_id)


@cache.cached_many(key="user:{user_id}", ttl=60)
async def get_users(user_ids: list[int]) -> dict[int, User]:
    return {}


class Repository:
    @cache.cached(ttl=60, ignore="self")
    async def get(self, user_id: int) -> User:
        return User(user_id)

    @cache.cached(ttl=60, ignore="self")
    def plain(self, user_id: int) -> User:
        return User(user_id)

    @cache.cached_many(key="user:{user_id}", ttl=60, ignore="self")
    async def many(self, user_ids: list[int]) -> dict[int, User]:
        return {}

    @classmethod
    @cache.cached(ttl=60, ignore="cls")
    async def of_class(cls, user_id: int) -> User:
        return User(user_id)

    @staticmethod
    @cache.cached(ttl=60)
    async def static(user_id: int) -> User:
        return User(user_id)


async def load() -> User:
    return User(1)


async def functions() -> None:
    assert_type(await get_user(1, deep=True), User | None)
    assert_type(await get_user.refresh(1), User | None)
    assert_type(await get_user.invalidate(1, deep=False), bool)
    assert_type(await get_user.inspect(1, deep=False), EntryInfo)
    assert_type(await get_users([1]), dict[int, User])
    assert_type(await cache.get_or_load("k", load, ttl=60), User)
    assert_type(await cache.get_or_load("k", lambda: load(), ttl=60), User)
    assert_type(cache.stats(), Stats)
    await get_user("1")  # type: ignore[arg-type]
    await get_user(1, True)  # type: ignore[call-arg]
    cache.cached(ttl=60, nul_ttl=1)  # type: ignore[call-arg]
    cache.configure(enabled="no")  # type: ignore[arg-type]


async def methods(repository: Repository) -> None:
    assert_type(await repository.get(1), User)
    assert_type(await Repository.get(repository, 1), User)
    assert_type(await repository.get.refresh(1), User)
    assert_type(await repository.many([1]), dict[int, User])
    assert_type(repository.plain(1), User)
    assert_type(await Repository.of_class(1), User)
    assert_type(await repository.of_class(1), User)
    assert_type(await Repository.static(1), User)
    await repository.get("1")  # type: ignore[arg-type]


def blocking(repository: Repository) -> None:
    assert_type(get_plain(1), User)
    assert_type(get_plain.invalidate(1), bool)
    assert_type(get_user.sync(1), User | None)
    assert_type(get_user.sync.refresh(1), User | None)
    assert_type(get_user.sync.invalidate(1, deep=False), bool)
    assert_type(get_users.sync([1]), dict[int, User])
    assert_type(repository.get.sync(1), User)
    assert_type(cache.sync.get_or_load("k", load, ttl=60), User)
    assert_type(cache.sync.get_or_load("k", lambda: User(1), ttl=60), User)
    assert_type(cache.sync.invalidate_tags("a", "b"), bool)
    get_user.sync("1")  # type: ignore[arg-type]
    get_plain("1")  # type: ignore[arg-type]


as_callable: Callable[[int], Awaitable[User | None]] = get_user


@cache.cached(ttl=60)
def flexible(*parts: int, **filters: str) -> int:
    return 0


@cache.cached(ttl=60)
def anything(*args: Any, **kwargs: Any) -> int:
    return 0


assert_type(flexible(1, a="b"), int)
anything()
anything.invalidate()


@cache.cached(ttl=60)
async def find_user(user_id: int) -> User:
    return User(user_id)


@cache.cached_many(key="plain:{user_id}", ttl=60)
def get_plain_users(user_ids: list[int]) -> dict[int, User]:
    return {}


async def annotated(
    one: AsyncCached[[int], User],
    plain: SyncCached[[int], User],
    many: AsyncCachedMany[[list[int]], dict[int, User]],
    plain_many: SyncCachedMany[[list[int]], dict[int, User]],
) -> None:
    assert_type(await one(1), User)
    assert_type(await one.invalidate(1), bool)
    assert_type(one.sync.refresh(1), User)
    assert_type(plain(1), User)
    assert_type(await many([1]), dict[int, User])
    assert_type(plain_many([1]), dict[int, User])
    await one("1")  # type: ignore[arg-type]
    await annotated(find_user, get_plain, get_users, get_plain_users)
    await annotated(get_plain, plain, many, plain_many)  # type: ignore[arg-type]


async def peek_and_set() -> None:
    assert_type(await get_user.peek(1, deep=True), User | None)
    assert_type(await get_user.set(User(1), 1), bool)
    assert_type(get_user.sync.peek(1), User | None)
    assert_type(get_plain.peek(1), User | None)
    assert_type(get_plain.set(User(1), user_id=1), bool)
    assert_type(await cache.set("k", 1, ttl=60), bool)
    get_plain.set("ann", 1)  # type: ignore[arg-type]
