"""An application that one release runs to fill Redis, and that later ones run to read it.

The names of this module, its functions and its classes are part of the stored bytes. Only add to it.
"""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from fractions import Fraction

from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from asyncguard import CacheMiddleware, Rule, SignedPickle
from asyncguard.sqlalchemy import watch
from tests.http.support import get

LIFE = timedelta(days=99 * 365)


@dataclass(frozen=True)
class Search:
    words: str
    since: date


@dataclass
class Post:
    id: int
    owner_id: int


async def search(app, query: Search, page: int = 1) -> list[Post]:
    return app.loaded([Post(1, 7), Post(2, 8)])


class App:
    def __init__(self, cache):
        self.cache = cache
        self.loads = 0
        self.users = cache.bloom("users", capacity=1000)

        @cache.cached(key="user:{id}", ttl=LIFE)
        async def user(id: int) -> dict:
            return self.loaded({"id": id, "name": "Zoë"})

        @cache.cached(key="titles:{author}", tags="author:{author}", ttl=LIFE)
        async def titles(author: str) -> list[str]:
            return self.loaded(["Hello"])

        @cache.cached(key="post:{id}", tags="owner:{result.owner_id}", ttl=LIFE)
        async def post(id: int) -> Post:
            return self.loaded(Post(id, 7))

        @cache.cached(key="ghost:{id}", ttl=LIFE, null_ttl=LIFE)
        async def ghost(id: int) -> dict | None:
            return self.loaded(None)

        @cache.cached_many(key="member:{id}", ttl=LIFE, null_ttl=LIFE)
        async def members(ids: list[int]) -> dict[int, str]:
            return self.loaded({1: "Ann", 2: "Bob"})

        @cache.cached(key="share:{id}", ttl=LIFE, codec=SignedPickle("0123456789abcdef"))
        async def share(id: int) -> Fraction:
            return self.loaded(Fraction(1, id))

        @cache.cached(key="price:{id}", ttl=LIFE)
        async def price(id: int) -> int:
            return self.loaded(100)

        @cache.cached(key="byline:{id}", ttl=LIFE)
        async def byline(id: int) -> str:
            return self.loaded(f"{(await titles('ann'))[0]}, by {(await user(id))['name']}")

        @cache.cached(key="total", ttl=LIFE)
        async def total() -> int:
            return self.loaded(sum([await price(id) for id in range(130)]))  # too many to name each

        @cache.cached(key="label:{value}", ttl=LIFE)
        async def label(value: bool | str) -> str:
            return self.loaded(repr(value))

        @cache.cached(key="essay:{id}", ttl=LIFE, version="2")
        async def essay(id: int) -> str:
            return self.loaded("word " * 300)

        @cache.page(ttl=LIFE, query=["style"])
        async def profile(request):
            return self.loaded(PlainTextResponse((await user(request.path_params["id"]))["name"]))

        self.byline, self.total, self.label, self.essay = byline, total, label, essay
        self.search = cache.cached(ttl=LIFE, ignore="app")(search)
        self.user, self.titles, self.post = user, titles, post
        self.ghost, self.members, self.share, self.price = ghost, members, share, price

        routes = [
            Route("/about", self._page("About", {"x-edition": "1"})),
            Route("/greeting", self._greeting),
            Route("/products/{id:int}", self._page("Anvil", {"cache-tag": "brand:acme"})),
            Route("/profiles/{id:int}", profile),
        ]
        rules = [
            Rule("/about", ttl=LIFE),
            Rule("/greeting", ttl=LIFE),
            Rule("/products/{id:int}", ttl=LIFE, tags=["product:{id}"]),
        ]
        self.site = CacheMiddleware(Starlette(routes=routes), cache=cache, rules=rules)

    async def count(self):
        async def count_posts() -> int:
            return self.loaded(2)

        return await self.cache.get_or_load("posts:count", count_posts, ttl=LIFE, tags=["posts"])

    async def about(self):
        page = await get(self.site, "/about?b=2&a=1")
        return page.status, page.headers["x-edition"], page.text

    async def greetings(self):
        return [(await get(self.site, "/greeting", {"accept-language": tag})).text for tag in ("en", "fr")]

    async def product(self):
        page = await get(self.site, "/products/42")
        return page.text, page.headers.get("cache-tag")

    async def labels(self):
        return [await self.label("True"), await self.label(True)]

    async def profile(self):
        return (await get(self.site, "/profiles/42?style=plain&utm_source=mail")).text

    @asynccontextmanager
    async def watching(self, role):
        """Gives a cached function of a watched table, whose one row has that role."""
        engine = create_async_engine("sqlite+aiosqlite://")
        async with engine.begin() as connection:
            await connection.execute(text("CREATE TABLE users (id INTEGER PRIMARY KEY, role TEXT)"))
            await connection.execute(text("INSERT INTO users VALUES (1, :role)"), {"role": role})
        watch(self.cache, engine)

        @self.cache.cached(key="role:{id}", ttl=LIFE)
        async def role_of(id: int) -> str:
            async with engine.connect() as connection:
                query = text("SELECT role FROM users WHERE id = :id")
                return self.loaded(await connection.scalar(query, {"id": id}))

        try:
            yield role_of
        finally:
            await engine.dispose()

    def _page(self, text, headers):
        async def endpoint(request):
            return self.loaded(PlainTextResponse(text, headers=headers))

        return endpoint

    async def _greeting(self, request):
        text = "Bonjour" if request.headers.get("accept-language") == "fr" else "Hello"
        return self.loaded(PlainTextResponse(text, headers={"vary": "Accept-Language"}))

    def loaded(self, value):
        self.loads += 1
        return value


# Each kind of entry: how to read it, and what that gives.
READS = {
    "plain": (lambda app: app.user(42), {"id": 42, "name": "Zoë"}),
    "default key": (lambda app: app.search(app, Search("a b", date(2024, 2, 29))), [Post(1, 7), Post(2, 8)]),
    "tags": (lambda app: app.titles("ann"), ["Hello"]),
    "result tags": (lambda app: app.post(1), Post(1, 7)),
    "absent row": (lambda app: app.ghost(404), None),
    "cached_many": (lambda app: app.members([1, 2, 3]), {1: "Ann", 2: "Bob"}),
    "get_or_load": (App.count, 2),
    "SignedPickle": (lambda app: app.share(3), Fraction(1, 3)),
    "warm": (lambda app: app.price(1), 100),
    "page": (App.about, (200, "1", "About")),
    "page with Vary": (App.greetings, ["Hello", "Bonjour"]),
    "page with Cache-Tag": (App.product, ("Anvil", None)),
    # From 0.2 on.
    "dependencies": (lambda app: app.byline(42), "Hello, by Zoë"),
    "many dependencies": (lambda app: app.total(), 13_000),
    "variants": (App.labels, ["'True'", "True"]),
    "settling": (lambda app: app.user(7), {"id": 7, "name": "Zoë"}),
    "version, over 1 kB": (lambda app: app.essay(1), "word " * 300),
    "page with dependencies": (App.profile, "Zoë"),
}
