"""What the client of a fill gets of the app's response."""

import pytest

from asyncguard._http.filling.client import Client

STATUS = (b"cache-status", b"asyncguard")
HEADERS = [(b"content-length", b"4"), (b"etag", b'"a"')]


def head_client(sent, conditions=()):
    async def send(message):
        sent.append(message)

    return Client(None, {"method": "HEAD"}, send, conditions)


@pytest.mark.parametrize(
    ("conditions", "status"),
    [([], 200), ([(b"range", b"bytes=0-1")], 200), ([(b"if-none-match", b'"a"')], 304)],
)
async def test_head_is_answered_by_the_head_of_a_relayed_response(conditions, status):
    client = head_client(sent := [], conditions)
    await client.start({"type": "http.response.start", "status": 200, "headers": HEADERS}, STATUS)
    assert client.is_answered
    await client.relay({"type": "http.response.body", "body": b"page"})
    head, end = sent
    assert (head["status"], HEADERS[0] in head["headers"]) == (status, status == 200)
    assert (end["body"], end["more_body"]) == (b"", False)
