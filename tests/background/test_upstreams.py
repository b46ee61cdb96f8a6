"""Loaders that call an HTTP upstream, which here is a local server."""

import asyncio
import errno
import json
import random
from dataclasses import dataclass
from email.utils import formatdate

import httpx
import pydantic
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from starlette.exceptions import HTTPException

from asyncguard._core.flight import copy_error
from asyncguard._core.lifetimes import rest_after
from tests.support import eventually
from tests.support.subjects import promptly, serves, stats

BRIEF = 0.05
NOON = "Mon, 04 Jan 2027 12:00:00 GMT"


def busy(retry_after="600", status=429, **headers):
    return HTTPException(status, headers={"Retry-After": retry_after, **headers})


async def test_a_429_in_the_background_drops_nothing(simple, cache, db):
    get = simple.one(ttl=BRIEF, stale_while_revalidate=60)
    await get(1)
    await asyncio.sleep(BRIEF)
    db.error = busy()
    await get(1)
    await eventually(lambda: stats(cache).hidden_errors)
    assert await get(1) == "old"
    assert len(db.calls) == 2


@pytest.mark.parametrize("ends_by", ["expiry", "key", "tag"])
async def test_it_holds_only_while_a_stale_value_can_be_served(simple, cache, db, ends_by):
    get = simple.one(ttl=BRIEF, stale_if_error=1 if ends_by == "expiry" else 60, tags="rows")
    await get(1)
    await asyncio.sleep(BRIEF)
    db.error = busy()
    assert await get(1) == "old"
    db.error, db.value = None, "new"
    if ends_by == "expiry":
        await serves(get, 1, "new")
    else:
        await (get.invalidate(1) if ends_by == "key" else cache.invalidate_tags("rows"))
        assert await get(1) == "new"


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        (" 2.5 ", 2.5),
        ("0", 1),
        ("9" * 5000, 3600),
        ("Mon, 04 Jan 2027 12:02:00 GMT", 120),
        ("Monday, 04-Jan-27 12:02:00 GMT", 120),
        ("Mon Jan  4 12:02:00 2027", 120),
        ("Mon, 04 Jan 2027 11:00:00 GMT", 1),
        ("Mon, 04 Jan 99999999999 12:00:00 GMT", 1),
        *[(junk, 1) for junk in ("", "-5", "nan", "inf", "soon", "\N{SUPERSCRIPT TWO}")],
    ],
    ids=lambda value: str(value)[:40],
)
def test_retry_after_is_seconds_or_a_date_and_is_bounded(header, seconds):
    assert rest_after(busy(header, Date=NOON)) == seconds


def test_a_date_counts_from_now_if_the_response_has_none(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1e9)
    assert rest_after(busy(formatdate(1e9 + 90, usegmt=True))) == 90


def test_no_header_gives_a_rest_out_of_bounds():
    pieces, choose = (
        [*NOON.split(), *["0", "7", "-1", "1e9", ".", ",", ":", "+9999"], " ", "9" * 30],
        random.Random(1).choices,
    )
    for _ in range(1000):
        assert (
            1 <= rest_after(busy(" ".join(choose(pieces, k=6)), Date=" ".join(choose(pieces, k=6)))) <= 3600
        )


def test_retry_after_is_found_under_the_apps_own_error():
    error = web.HTTPBadGateway()
    error.__cause__ = busy("30")
    assert rest_after(error) == 30


async def test_five_aiohttp_handlers_each_send_the_error_of_a_shared_load(simple, cache, db):
    get, app, hold = simple.one(), web.Application(), db.hold()

    async def handle(request):
        try:
            await get(1)
        except web.HTTPBadGateway as error:
            error.headers.add("x-for", request.query["for"])
            raise

    app.router.add_get("/", handle)
    db.error = web.HTTPBadGateway(text="upstream is down")
    async with TestClient(TestServer(app)) as client:
        requests = asyncio.gather(*[client.get("/", params={"for": n}) for n in range(5)])
        await eventually(lambda: stats(cache).waiters == 4)
        hold.release()
        answers = [(r.status, r.headers.getall("x-for"), await r.text()) for r in await promptly(requests)]
    assert answers == [(502, [str(n)], "upstream is down") for n in range(5)]
    assert len(db.calls) == 1


@dataclass(frozen=True, slots=True)
class Frozen(Exception):
    reason: str


@pytest.mark.parametrize(
    ("error", "field"),
    [
        (FileNotFoundError(errno.ENOENT, "gone", "a.txt"), "filename"),
        (ConnectionError(errno.EPIPE, "cut"), "errno"),
        (json.JSONDecodeError("bad", "{", 1), "colno"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object"),
        (ExceptionGroup("all", [OSError()]), "exceptions"),
        (httpx.HTTPStatusError("no", request=None, response=httpx.Response(500)), "response"),
        (busy(), "headers"),
        (Frozen("no"), "reason"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_waiters_error_is_like_the_loaders(error, field):
    object.__setattr__(error, "__cause__", KeyError())
    copy = copy_error(error)
    assert copy is not error
    assert (type(copy), repr(copy), copy.__cause__) == (type(error), repr(error), error.__cause__)
    assert getattr(copy, field) == getattr(error, field)


def test_an_error_that_cannot_be_copied_is_shared():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.TypeAdapter(int).validate_python("x")
    assert copy_error(raised.value) is raised.value
