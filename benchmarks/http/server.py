"""The app under uvicorn, and a plain client for it."""

import json
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

from benchmarks.results import CheckFailed, require
from tests.support import serve

from . import pages

_DEADLINE = 20


@contextmanager
def server(setup, redis):
    env = {
        "BENCHMARK_LIBRARY": setup.library,
        "BENCHMARK_TIER": setup.tier.name,
        "BENCHMARK_REDIS": redis.url,
    }
    with serve("benchmarks.http.app:app", env=env) as url:
        yield Server(url)


@dataclass(frozen=True)
class Reply:
    content: object
    size: int
    cookie: str | None


@dataclass(frozen=True)
class Server:
    url: str

    def calls(self):
        """How often the app's routes have run."""
        return self.request(pages.CALLS, {}, method="POST").content

    def request(self, path, headers, method="GET"):
        """Like wrk, it adds no header but `Host`, so the two share cache entries."""
        with closing(HTTPConnection(urlsplit(self.url).netloc, timeout=_DEADLINE)) as connection:
            connection.putrequest(method, path, skip_host="Host" in headers, skip_accept_encoding=True)
            for name, value in headers.items():
                connection.putheader(name, value)
            try:
                connection.endheaders()
                response = connection.getresponse()
                body = response.read()
            except OSError as error:
                raise CheckFailed(f"no answer: {error}") from error
        require(response.status == 200, f"answered {response.status}")
        return Reply(json.loads(body), len(body), response.getheader("set-cookie"))
