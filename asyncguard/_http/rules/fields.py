"""Header fields and their syntax (RFC 9110, section 5).

Every parser takes any bytes, runs in linear time, and answers `None` or nothing for what it cannot read.
"""

import re
import zlib
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from gzip import GzipFile
from io import BytesIO

Header = tuple[bytes, bytes]
Headers = Sequence[Header]
"""Pairs with lower-case names. Never a mapping: order and repeated names matter."""

TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

_LONGEST_DELTA = 2**31
_PIECE_BYTES = 1 << 16
_MEMBER = re.compile(rb'(?:[^,"]++|"(?:[^"\\]++|\\.)*+"?)++', re.DOTALL)
_RESTRICTION = re.compile(rb"(?<![^;\s])(?:no-cache|no-store|private)(?![^;\s=])")
_MONTHS = b"jan feb mar apr may jun jul aug sep oct nov dec".split()
_TIME = rb"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)"
_DATE_FORMS = (
    re.compile(rb"[a-z]{3}, (?P<day>\d\d) (?P<month>[a-z]{3}) (?P<year>\d{4}) %b gmt" % _TIME),
    re.compile(rb"[a-z]{6,9}, (?P<day>\d\d)-(?P<month>[a-z]{3})-(?P<year>\d\d) %b gmt" % _TIME),
    re.compile(rb"[a-z]{3} (?P<month>[a-z]{3}) (?P<day>[ \d]\d) %b (?P<year>\d{4})" % _TIME),
)
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authentication-info proxy-authorization "
    b"proxy-connection te transfer-encoding upgrade".split()
)


@lru_cache(maxsize=256)
def cache_status(outcome: str, detail: str | None = None) -> Header:
    """RFC 9211. `outcome` is its parameters, such as `fwd=uri-miss; stored`. Neither may hold a quote."""
    value = f"asyncguard; {outcome}" if detail is None else f'asyncguard; {outcome}; detail="{detail}"'
    return b"cache-status", value.encode()


HIT = cache_status("hit")


def field(headers: Headers, name: bytes) -> bytes | None:
    """The value of a field, with its lines combined."""
    found = None
    for other, value in headers:
        if other == name:
            found = value.strip() if found is None else b"%b, %b" % (found, value.strip())
    return found


def without(headers: Headers, names: Container[bytes]) -> list[Header]:
    return [header for header in headers if header[0] not in names]


def lower_cased(headers: Iterable[Sequence[bytes]]) -> list[Header]:
    """An app that writes `Set-Cookie` with capitals must not slip past the checks."""
    return [(bytes(name).lower(), bytes(value)) for name, value in headers]


def end_to_end(headers: Headers) -> list[Header]:
    """Drop the fields that describe one connection (RFC 9111, section 3.1)."""
    named = members((field(headers, b"connection") or b"").lower())
    return without(headers, _HOP_BY_HOP.union(named))


def members(value: bytes | None) -> list[bytes]:
    """The members of a comma-separated list. A comma inside quotes separates nothing."""
    return [member for found in _MEMBER.findall(value or b"") if (member := found.strip())]


def directives(value: bytes | None) -> dict[bytes, bytes]:
    """`Cache-Control`, by lower-case name. Of two with one name, the first counts."""
    found: dict[bytes, bytes] = {}
    for member in members(value):
        name, _, argument = member.partition(b"=")
        found.setdefault(name.rstrip().lower(), argument.removeprefix(b'"').removesuffix(b'"'))
        # Read strictly, "private; max-age=0" is one unknown directive, and a rule's ttl would share the page.
        for restriction in _RESTRICTION.findall(member.partition(b'"')[0].lower()):
            found.setdefault(restriction, b"")
    return found


def number(value: bytes | None, at_most: int = 2**63) -> int | None:
    if value is None or not value.isdigit():
        return None
    # int() refuses a few thousand digits, and twenty are already beyond every limit.
    return min(int(value.lstrip(b"0")[:20] or b"0"), at_most)


def delta_seconds(value: bytes | None) -> int | None:
    return number(value, _LONGEST_DELTA)


def content_length(headers: Headers) -> int | None:
    return number(field(headers, b"content-length"))


def decoded(headers: Headers, body: bytes, at_most: int) -> bytes | None:
    """The body without its content coding, unless that is not gzip or the result is too large."""
    if (coding := field(headers, b"content-encoding")) is None:
        return body
    if coding.lower() != b"gzip":
        return None
    content = bytearray()
    # Not zlib by itself, which stops after the first of a body's members.
    with suppress(OSError, EOFError, zlib.error), GzipFile(fileobj=BytesIO(body)) as file:
        while len(content) <= at_most:
            if not (piece := file.read(_PIECE_BYTES)):
                return bytes(content)
            content += piece
    return None


def http_date(value: bytes | None, now: float) -> int | None:
    """One of HTTP's three date forms, as Unix time.

    `email.utils` also reads other zones and malformed dates, which in `Expires` must mean "expired".
    """
    text = (value or b"").lower()
    parts = next(filter(None, (form.fullmatch(text) for form in _DATE_FORMS)), None)
    if parts is None:
        return None
    year, day, hour, minute, second = map(int, parts.group("year", "day", "hour", "minute", "second"))
    if len(parts["year"]) == 2:
        latest = datetime.fromtimestamp(now, UTC).year + 50
        year = latest - (latest - year) % 100
    try:
        month = _MONTHS.index(parts["month"]) + 1
        moment = datetime(year, month, day, hour, minute, 59 if second == 60 else second, tzinfo=UTC)
    except ValueError:
        return None
    return int(moment.timestamp())


def printable_name(name: bytes) -> str:
    """A field name that a client chose, made safe for a header or a log line."""
    return "".join(part.decode() for part in TOKEN.findall(name[:64]))
