"""The recipes of docs/pages.md. Each app has a process, as Django's settings are global."""

import asyncio
import json
import sys
import types
from contextlib import asynccontextmanager

import httpx
import pytest

from asyncguard import Cache, CacheMiddleware, Rule
from tests.support import Worker

RULES = [Rule("/posts/{id:int}", ttl=60, tags=["post:{id}"]), Rule("/form", ttl=60)]
POST = {"title": "old"}


def django_site(cache, folder):
    import django
    from django.conf import settings

    urls = sys.modules["urls"] = types.ModuleType("urls")
    settings.configure(
        ALLOWED_HOSTS=["shop.test"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db"}},
        INSTALLED_APPS=[
            f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions", "messages")
        ],
        MIDDLEWARE=[  # as `startproject` writes it
            "django.middleware.security.SecurityMiddleware",
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.middleware.common.CommonMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
            "django.middleware.clickjacking.XFrameOptionsMiddleware",
        ],
        ROOT_URLCONF="urls",
        SECRET_KEY="secret",
    )
    django.setup()
    from django.contrib import auth
    from django.core.asgi import get_asgi_application
    from django.core.management import call_command
    from django.db import transaction
    from django.http import HttpResponse
    from django.middleware.csrf import get_token
    from django.urls import path
    from starlette.applications import Starlette
    from starlette.routing import Mount

    def login(request, name):
        auth.login(request, auth.get_user_model().objects.create(username=name))
        return HttpResponse()

    @transaction.atomic
    def edit(request):
        POST["title"] = "new"
        transaction.on_commit(lambda: cache.sync.invalidate_tags("post:1"))
        return HttpResponse()

    urls.urlpatterns = [
        path("posts/<int:id>", lambda request, id: HttpResponse(f"{POST['title']} {request.user.username}")),
        path("form", lambda request: HttpResponse(get_token(request))),
        path("login/<name>", login),
        path("edit", edit),
    ]
    call_command("migrate", verbosity=0)
    site = Starlette(routes=[Mount("/", get_asgi_application())], lifespan=cache.lifespan)
    return CacheMiddleware(site, cache, RULES, ignore_cookies=["csrftoken"])


def litestar_site(cache, folder, is_inside=False):
    from litestar import Litestar, Request, Response, get, post
    from litestar.middleware import DefineMiddleware
    from litestar.middleware.session.server_side import ServerSideSessionConfig

    gone = {KeyError: lambda request, error: Response("gone", status_code=410)}

    @get("/posts/{id:int}", skip_session=True, exception_handlers=gone)
    async def show(id: int, request: Request) -> str:
        if not id:
            raise KeyError(id)
        session = await request.app.stores.get("sessions").get(request.cookies.get("session", ""))
        return f"{POST['title']} {json.loads(session or '{}').get('name', '')}"

    @get("/form", skip_session=True)
    async def form(request: Request) -> Response[str]:
        return Response(request.headers.get("user-agent", ""), headers={"cache-control": "private"})

    @post("/login/{name:str}")
    async def login(name: str, request: Request) -> None:
        request.session["name"] = name

    @post("/edit")
    async def edit() -> None:
        POST["title"] = "new"
        await cache.invalidate_tags("post:1")

    middleware = [ServerSideSessionConfig().middleware]
    if is_inside:
        middleware.append(DefineMiddleware(CacheMiddleware, cache=cache, rules=RULES))
    app = Litestar([show, form, login, edit], lifespan=[cache.lifespan], middleware=middleware)
    return app if is_inside else CacheMiddleware(app, cache, RULES)


def quart_site(cache, folder):
    from quart import Quart, request, session

    app = Quart(__name__)
    app.secret_key = "secret"
    app.asgi_app = CacheMiddleware(app.asgi_app, cache, RULES)

    @app.while_serving
    async def use_cache():
        async with cache:
            yield

    @app.get("/posts/<int:id>")
    async def show(id):
        return f"{POST['title']} {session.get('name', '')}"

    @app.get("/form")
    async def form():
        return request.headers.get("user-agent", ""), {"cache-control": "private"}

    @app.post("/login/<name>")
    async def login(name):
        session["name"] = name
        return ""

    @app.post("/edit")
    async def edit():
        POST["title"] = "new"
        await cache.invalidate_tags("post:1")
        return ""

    return app


@asynccontextmanager
async def serving(app):
    """Plays the server's part in the lifespan, and gives each request a task and a copy of its state."""
    state, inbox, outbox = {}, asyncio.Queue(), asyncio.Queue()
    scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": state}
    task = asyncio.create_task(app(scope, inbox.get, outbox.put))

    async def announce(event):
        inbox.put_nowait({"type": event})
        assert (await asyncio.wait_for(outbox.get(), 20))["type"] == f"{event}.complete"

    await announce("lifespan.startup")

    async def serve(scope, receive, send):
        await asyncio.create_task(app({**scope, "state": dict(state)}, receive, send))

    yield serve
    await announce("lifespan.shutdown")
    await task


def browser(app, name):
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(app),
        base_url="http://shop.test",
        headers={"user-agent": name},
        cookies={"_ga": name},
    )


async def read(client):
    reply = await client.get("/posts/1")
    return reply.text.strip(), reply.headers["cache-status"].split("; ")[1]


async def submit(client, url):
    await client.get("/form")
    reply = await client.post(url, headers={"x-csrftoken": client.cookies.get("csrftoken", "")})
    assert reply.is_success, reply.text


async def use(app, is_django):
    async with serving(app) as app:
        ann, guest = browser(app, "ann"), browser(app, "guest")
        if not is_django:  # The second call of the app must not find the first one's parsed request.
            assert (await ann.get("/form")).text == "ann"
        await submit(ann, "/login/ann")
        assert await read(ann) == ("old ann", "fwd=bypass")
        crowd = [await read(browser(app, f"visitor{number}")) for number in range(20)]
        assert crowd == [("old", "fwd=uri-miss")] + [("old", "hit")] * 19
        assert await read(ann) == ("old ann", "fwd=bypass")

        forms = [await client.get("/form") for client in (guest, browser(app, "other"))]
        assert forms[0].text != forms[1].text
        assert await read(guest) == ("old", "hit")
        if is_django:
            assert (await guest.get("/posts/1")).headers["vary"] == "Cookie"
            assert (await guest.post("/edit")).status_code == 403
            assert (await guest.post("/edit", data={"csrfmiddlewaretoken": forms[0].text})).is_success

        await submit(ann, "/edit")
        assert [(await read(client))[0] for client in (ann, guest)] == ["new ann", "new"]


def run(site, url, folder):
    asyncio.run(use(site(Cache(url), folder), site is django_site))


@pytest.mark.parametrize("site", [django_site, litestar_site, quart_site])
def test_guests_share_and_users_do_not(site, redis, tmp_path):
    with Worker(run, site, redis.url, tmp_path) as worker:
        worker.result()


def run_inside_litestar(url):
    async def main():
        async with serving(litestar_site(Cache(url), None, is_inside=True)) as app:
            for name, outcome in (("ann", "fwd=uri-miss"), ("bob", "hit")):
                client = browser(app, name)
                assert (await client.get("/form")).text == name
                assert await read(client) == ("old", outcome)
            await submit(client, "/login/bob")
            assert await read(client) == ("old bob", "fwd=bypass")
            assert (await browser(app, "guest").get("/posts/0")).status_code == 410

    asyncio.run(main())


def test_among_litestars_own_middleware(redis):
    with Worker(run_inside_litestar, redis.url) as worker:
        worker.result()
