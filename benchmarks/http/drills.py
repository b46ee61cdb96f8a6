"""Fault drills for the response caches."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.drill import Drill, count_of
from benchmarks.results import Outcome, require

from . import pages
from .adapters import SETUPS
from .server import server

_REQUESTS = 100
_ONE_SITE = {"Host": "shop.example"}  # As behind a load balancer. By default, each port is a site.


def _stampede(setup, redis):
    with server(setup, redis) as one, server(setup, redis) as other, ThreadPoolExecutor(_REQUESTS) as pool:
        replies = pool.map(lambda app: app.request(pages.SLOW, _ONE_SITE), [one, other] * (_REQUESTS // 2))
        require(all(reply.content == "slow" for reply in replies), "sent a wrong page")
        calls = one.calls() + other.calls()
    return Outcome(f"{count_of(calls, 'call')} of the app", calls == 1)


def _two_users(header, prefix, setup, redis):
    with server(setup, redis) as app:
        _require_caching(app)
        for user in ("ann", "bob"):
            credential = prefix + user
            if credential not in _visit(app, pages.ME, {header: credential}).content:
                return Outcome("got the other's page", False)
    return Outcome("each their own", True)


def _set_cookie(setup, redis):
    with server(setup, redis) as app:
        _require_caching(app)
        # Some caches treat a visitor who has any cookie differently from one who has none.
        visits = [{}, {}, {"Cookie": "theme=dark"}, {"Cookie": "theme=dark"}]
        cookies = [_visit(app, pages.SESSION, headers).cookie for headers in visits]
    given = [cookie for cookie in cookies if cookie]
    if len(set(given)) < len(given):
        return Outcome("cookie replayed", False)
    return Outcome("each their own", True) if given == cookies else Outcome("hits set no cookie", False)


def _require_caching(app):
    """A cache that stored nothing would pass every drill."""
    for _ in range(2):
        _visit(app, pages.SMALL, {})
    require(app.calls() == 1, "cached nothing")


def _visit(app, path, headers):
    reply = app.request(path, headers)
    time.sleep(0.2)  # Some caches store a response only after they have sent it.
    return reply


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
