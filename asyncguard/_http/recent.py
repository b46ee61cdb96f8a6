"""For the command: which request a stored page is for.

Redis has only digests. A process still knows the recent requests behind them, from its memos.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol
from urllib.parse import unquote_to_bytes
from weakref import WeakSet

from msgspec import Struct

from asyncguard._core.engine import Engine
from asyncguard._core.policy import Policy
from asyncguard._fleet import add_topic
from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Header, field
from asyncguard._http.rules.known import Names
from asyncguard._http.rules.memo import Memo
from asyncguard._http.rules.variants import SELECTORS
from asyncguard._http.sharing.query import Queries
from asyncguard._http.site import Site

PAGES = "pages"

_HIDDEN = b"<hidden>"
# Any other header may identify a client, so its value stays in the process.
_TOLD = Names(
    (
        "accept",
        "accept-encoding",
        "accept-language",
        "origin",
        "x-forwarded-host",
        "x-forwarded-proto",
        *known.SELECTING.texts,
    )
)


class Asked(Struct):
    """What is behind a page's key or, with `headers` alone, behind a selector."""

    headers: list[str]
    rule: str = ""
    scheme: str = ""
    host: str = ""
    path: str = ""
    query: str = ""
    is_personal: bool = False  # its key holds a user or a tenant


class _Section(Protocol):
    site: Site
    policy: Policy
    queries: Queries
    keys: Memo[Any, str]


_SECTIONS: WeakSet[_Section] = WeakSet()


def answer_for(section: _Section) -> None:
    """From now on, this process tells the command of the section's recent requests."""
    _SECTIONS.add(section)
    add_topic(PAGES, _recall)


def _recall(engine: Engine, digests: Sequence[str]) -> dict[str, Asked]:
    wanted = set(digests)
    found = {
        selector: Asked(_told(request))
        for (_, *request), selector in SELECTORS.copy().items()
        if selector in wanted
    }
    for section in list(_SECTIONS):
        if section.site.engine is engine:
            found |= {
                key: _asked(section, parts) for parts, key in section.keys.copy().items() if key in wanted
            }
    return found


def _asked(section: _Section, parts: tuple[Any, ...]) -> Asked:
    """`parts` are those of `decide`."""
    query, _, path, _, scheme, who, _, keyed = parts
    credentials = Names((*known.CREDENTIAL_QUERY.texts, *section.site.lists.credential_query))
    pairs = []
    for pair in section.queries[query].kept.split(b"&") if query else ():
        name = pair.partition(b"=")[0]
        is_secret = unquote_to_bytes(name.replace(b"+", b" ")).lower() in credentials
        pairs.append(name + b"=" + _HIDDEN if is_secret else pair)
    return Asked(
        _told(header for header in keyed if header[0] != b"host"),
        section.policy.name,
        scheme or "http",
        (field(keyed, b"host") or b"").decode("latin-1").lower(),
        path.encode(errors="replace").decode(),
        b"&".join(pairs).decode("latin-1"),
        bool(who),
    )


def _told(headers: Iterable[Header]) -> list[str]:
    return [
        (name + b": " + (value if name in _TOLD else _HIDDEN)).decode("latin-1") for name, value in headers
    ]
