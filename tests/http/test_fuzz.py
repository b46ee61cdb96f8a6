"""Malformed headers, in either direction, get a clean answer: never an exception or a hang."""

import random
import re
import time

import pytest

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard._http.rules.conditions import excerpt
from asyncguard._http.rules.freshness import Defaults, assess
from asyncguard._http.rules.variants import selector
from asyncguard._http.sharing.headers import HeaderSorter
from tests.http.support import Origin, get

DATES = [b"Sun, 06 Nov 2094 08:49:37 GMT", b"Sunday, 06-Nov-94 08:49:60 GMT", b"Sun Nov  6 08:49:37 0001"]
REQUEST = {
    b"accept-language": [b"en, de;q=0.5"],
    b"cookie": [b"_ga=1; _gid=2"],
    b"forwarded": [b'for="[::1]:80";host=a, for=b'],
    b"if-modified-since": DATES,
    b"if-none-match": [b'W/"a", "b"', b"*"],
    b"if-range": [b'"a"', *DATES],
    b"range": [b"bytes=1-3", b"bytes=-2", b"bytes=2-", b"bytes=9-"],
}
RESPONSE = {
    b"age": [b"10, 20"],
    b"cache-control": [b'max-age=60, x="a,\\"b"', b"s-maxage=0, stale-while-revalidate=9, stale-if-error=9"],
    b"cache-tag": [b"a, b:{c}"],
    b"connection": [b"close, etag"],
    b"content-length": [b"5"],
    b"date": DATES,
    b"etag": [b'"a"'],
    b"expires": DATES,
    b"last-modified": DATES,
    b"pragma": [b"no-cache"],
    b"vary": [b"Accept-Language, cookie"],
}
JUNK = [*(bytes([byte]) for byte in b'",;=\\ \t-*09.:%{\x00\xb2\xff'), b"", b"9" * 30, b"9" * 5000]


def mangled(chance, samples):
    headers = []
    for name in chance.choices(list(samples), k=chance.randrange(5)):
        value = bytearray(chance.choice(samples[name]))
        for _ in range(chance.randrange(3)):
            at = chance.randrange(len(value) + 1)
            value[at : at + chance.choice([0, 1, 1, 99])] = chance.choice(JUNK)
        headers.append((name, bytes(value)))
    return headers


async def test_mangled_headers():
    chance = random.Random(9111)

    async def respond(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": mangled(chance, RESPONSE)})
        await send({"type": "http.response.body", "body": b"01234"})

    app = CacheMiddleware(Origin(lambda request: respond), Cache(), [Rule("/{page}", ttl=60)])
    statuses = set()
    for number in range(4000):
        reply = await get(app, f"/{number // 3}", mangled(chance, REQUEST))
        statuses.add(reply.status)
        assert reply.answered.is_set()
        assert re.fullmatch(r'[\w=; -]+(detail="[\w -]+")?', reply.outcome)
        assert reply.body == b"01234" if reply.status == 200 else reply.body in b"01234"
    assert statuses == {200, 206, 304, 416}


@pytest.mark.parametrize("unit", [b'"', b'"\\', b",", b" ", b"9", b"for=", b' for="a', b"_ga_", b"W/"])
def test_long_values_take_linear_time(unit):
    value = unit * (65536 // len(unit))
    began = time.process_time()
    for name in [*REQUEST, *RESPONSE]:
        headers = [(name, value), (b"etag", b'"a"')]
        HeaderSorter().sort(headers)
        selector((name,), headers)
        assess(200, headers, Defaults(ttl=60), 0)
        excerpt(headers, 200, headers, 5, 0)
    assert time.process_time() - began < 2
