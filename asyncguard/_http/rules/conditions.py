"""Answers to conditional and range requests, cut from a whole response (RFC 9110, sections 13 and 14)."""

import re
from typing import NamedTuple

from asyncguard._http.rules.fields import Header, Headers, field, http_date, number, without

_ENTITY_TAG = re.compile(rb'"[^"]*+"')
_ONE_RANGE = re.compile(rb"bytes=[ \t]*+(\d*+)-(\d*+)", re.IGNORECASE)
_ABOUT_THE_BODY = frozenset(
    b"content-digest content-encoding content-language content-length content-md5 content-range "
    b"content-type transfer-encoding".split()
)
_ABOUT_ALL_BYTES = frozenset({b"content-digest", b"content-length", b"content-md5", b"content-range"})

# With the page's lifetime on a 416, a cache further out could store the refusal as the page.
_LIFETIMES = (b"cache-control", b"edge-control", b"expires", b"surrogate-control")  # the ends of names


class Excerpt(NamedTuple):
    """What a client gets in place of the whole response: a new head, and `body[start:stop]`."""

    status: int
    headers: list[Header]
    start: int = 0
    stop: int = 0


def excerpt(
    conditions: Headers,
    status: int,
    headers: Headers,
    size: int | None,
    now: float,
    born: float | None = None,
) -> Excerpt | None:
    """A 304, 206 or 416, or `None` for the whole response. Without a `size`, ranges are ignored.

    `born` stands for the `Date` of a stored response.
    """
    if status != 200:
        return None
    if _not_modified(conditions, headers, now, born):
        return Excerpt(304, without(headers, _ABOUT_THE_BODY))
    if not size or not _same_representation(field(conditions, b"if-range"), headers, now):
        return None
    span = _span(field(conditions, b"range"), size)
    if span is None:
        return None
    start, stop = span
    if start >= stop:
        kept = [each for each in without(headers, _ABOUT_THE_BODY) if not each[0].endswith(_LIFETIMES)]
        return Excerpt(416, [*kept, (b"content-range", b"bytes */%d" % size), (b"content-length", b"0")])
    part = [
        (b"content-range", b"bytes %d-%d/%d" % (start, stop - 1, size)),
        (b"content-length", b"%d" % (stop - start)),
    ]
    return Excerpt(206, without(headers, _ABOUT_ALL_BYTES) + part, start, stop)


def _not_modified(conditions: Headers, headers: Headers, now: float, born: float | None) -> bool:
    if (wanted := field(conditions, b"if-none-match")) is not None:
        etag = (field(headers, b"etag") or b"").removeprefix(b"W/")
        # Some apps leave out the quotes, and their clients send the tag back as it came.
        return wanted == b"*" or (etag != b"" and (wanted == etag or etag in _ENTITY_TAG.findall(wanted)))
    since = http_date(field(conditions, b"if-modified-since"), now)
    if since is None:
        return False
    stated = field(headers, b"last-modified") or field(headers, b"date")
    modified = born if stated is None else http_date(stated, now)
    return modified is not None and modified <= since


def _same_representation(if_range: bytes | None, headers: Headers, now: float) -> bool:
    if if_range is None:
        return True
    if if_range.startswith(b'"'):
        return if_range == field(headers, b"etag")
    return if_range == field(headers, b"last-modified") and http_date(if_range, now) is not None


def _span(value: bytes | None, size: int) -> tuple[int, int] | None:
    """`None` for several ranges or a malformed one: a server may always ignore `Range`."""
    if not (found := _ONE_RANGE.fullmatch(value or b"")):
        return None
    first, last = number(found[1]), number(found[2])
    if first is None:
        return None if last is None else (max(size - last, 0), size)
    if last is None:
        return first, size
    return None if last < first else (first, min(last + 1, size))
