"""`Vary`: which requests a stored response is for (RFC 9111, section 4.1)."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from msgspec import msgpack

from asyncguard._http.rules.fields import TOKEN, Header, Headers, field, members, without
from asyncguard._http.rules.memo import Memo

_OPAQUE = frozenset({b"authorization", b"cookie", b"referer", b"user-agent"})
_CASE_BLIND = frozenset({b"accept-encoding", b"accept-language"})


def digest(parts: object) -> str:
    """Stands for `parts` in Redis, which must never hold a request's header values."""
    return blake2b(msgpack.encode(parts), digest_size=16).hexdigest()


def varies_on(response: Headers) -> tuple[bytes, ...] | None:
    """The request headers that selected a response, or `None` if no other request can match it."""
    names = set(members((field(response, b"vary") or b"").lower()))
    if b"*" in names or not all(map(TOKEN.fullmatch, names)):
        return None
    if field(response, b"content-encoding") is not None:
        # An app that compresses and forgets to say so would send gzip to clients that cannot read it.
        names.add(b"accept-encoding")
    return tuple(sorted(names))


def varying_on(headers: Headers, names: Iterable[bytes]) -> list[Header]:
    """The headers, with these names in their `Vary` too."""
    vary = members(field(headers, b"vary"))
    present = set(map(bytes.lower, vary))
    vary += [name.title() for name in names if name not in present]
    return [*without(headers, (b"vary",)), (b"vary", b", ".join(vary))]


def selector(names: tuple[bytes, ...], request: Headers) -> str:
    """Equal for two requests exactly if they match in these headers."""
    if not names:
        return ""
    parts: list[object] = [names]
    for name, value in request:
        if name in names:
            parts.append((name, value))
    return SELECTORS[tuple(parts)]


def _selector(parts: tuple[Any, ...]) -> str:
    names, *request = parts
    return digest([(name, _normalized(name, field(request, name))) for name in names])


def _normalized(name: bytes, value: bytes | None) -> bytes | None:
    # The order stays: though "en, de" and "de, en" weigh the same, most apps pick the first.
    if value is None or name in _OPAQUE or b'"' in value:
        return value
    return b",".join(map(bytes.strip, (value.lower() if name in _CASE_BLIND else value).split(b",")))


SELECTORS = Memo(_selector)
