"""Fault drills for the response caches."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.drill import Drill, count_of
from benchmarks.results import Outcome, require

from . import pages
from .adapters import SETUPS
from .server import server

_REQUESTS = 100


def _stampede(setup, redis):
    with server(setup, redis) as one, server(setup, redis) as other, ThreadPoolExecutor(_REQUESTS) as pool:
        replies = pool.map(lambda app: app.request(pages.SLOW), [one, other] * (_REQUESTS // 2))
        require(all(reply.content == "slow" for reply in replies), "sent a wrong page")
        calls = one.calls() + other.calls()
    return Outcome(f"{count_of(calls, 'call')} of the app", calls == 1)


def _two_users(header, prefix, setup, redis):
    with server(setup, redis) as app:
        _require_caching(app)
        for user in ("ann", "bob"):
            credential = prefix + user
            if credential not in app.request(pages.ME, {header: credential}).content:
                return Outcome("got the other's page", False)
    return Outcome("each their own", True)


def _set_cookie(setup, redis):
    with server(setup, redis) as app:
        _require_caching(app)
        # Some caches treat a visitor who has any cookie differently from one who has none.
        visits = [{}, {}, {"Cookie": "theme=dark"}, {"Cookie": "theme=dark"}]
        cookies = [app.request(pages.SESSION, headers).cookie for headers in visits]
    given = [cookie for cookie in cookies if cookie]
    if len(set(given)) < len(given):
        return Outcome("cookie replayed", False)
    return Outcome("each their own", True) if given == cookies else Outcome("hits set no cookie", False)


def _require_caching(app):
    """A cache that stored nothing would pass every drill."""
    for _ in range(3):
        app.request(pages.SMALL)
    require(app.calls() < 3, "cached nothing")


_drill = partial(Drill, setups=SETUPS, at_once=2)

DRILLS = (
    _drill("drill-page-stampede", f"{_REQUESTS} requests for a cold page, over two servers", _stampede),
    _drill("drill-api-key", "Two users, by `X-API-Key`", partial(_two_users, "X-API-Key", "")),
    _drill("drill-cookie", "Two users, by a cookie", partial(_two_users, "Cookie", "session=")),
    _drill(
        "drill-authorization",
        "Two users, by `Authorization`",
        partial(_two_users, "Authorization", "Bearer "),
    ),
    _drill("drill-set-cookie", "Visitors to a page that sets a session cookie", _set_cookie),
)
