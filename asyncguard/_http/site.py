"""What the rules of one middleware have in common, and the checks of its options."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from asyncguard._core.engine import Engine
from asyncguard._http.rule import carrier, names_in, texts
from asyncguard._http.rules import known
from asyncguard._http.rules.fields import TOKEN
from asyncguard._http.rules.known import Names
from asyncguard._http.sharing.carriers import Common, Name
from asyncguard._http.sharing.headers import Lists
from asyncguard._http.sharing.identity import Tenants
from asyncguard._http.sharing.refusals import Refusals

_NEVER_IGNORED = (b"authorization", b"cookie", b"proxy-authorization", b"x-api-key")
_FIX = (
    'Name what is harmless, list your credentials as in credentials=["cookie:sessionid"], or say anyone=True'
    " on the rules whose pages are the same for every user"
)


@dataclass(slots=True)
class Site:
    engine: Engine
    lists: Lists
    common: Common
    owner: Callable[[], str]  # see owner.py
    compress: bool
    version: str | int | None = None  # of each rule that has none
    tenants: Tenants = field(init=False)
    refusals: Refusals = field(init=False)

    def __post_init__(self) -> None:
        self.tenants = Tenants(self.engine)
        self.refusals = Refusals(self.lists)


def checked_lists(
    ignore_headers: Iterable[str], ignore_cookies: Iterable[str], credentials: Iterable[str] | None
) -> Lists:
    headers = tuple(name.strip().lower() for name in texts("ignore_headers", ignore_headers, "x-app-version"))
    cookies = tuple(map(str.strip, texts("ignore_cookies", ignore_cookies, "theme")))
    for name in filter(Names(headers).__contains__, _NEVER_IGNORED):
        raise ValueError(f"ignore_headers covers {name.decode()!r}, which is a credential. {_FIX}")
    if "*" in cookies:
        raise ValueError(f"ignore_cookies covers every cookie, sessions too. {_FIX}")
    for name in sorted(known.ORIGIN.exact.intersection(map(str.encode, headers))):
        raise ValueError(
            f"ignore_headers names {name.decode()!r}, which says what site is asked and is always in the key:"
            " remove it"
        )
    named: dict[str, list[str]] = {"header": [], "cookie": [], "query": []}
    for text in texts("credentials", () if credentials is None else credentials, "cookie:sessionid"):
        place, name_there = _credential(text)
        named[place].append(name_there)
    in_headers, in_cookies, in_query = map(tuple, named.values())
    return Lists(headers, cookies, in_headers, in_cookies, in_query, credentials is not None)


def checked_shared(shared: Iterable[Name]) -> tuple[Name, ...]:
    found: list[Name] = []
    for each in names_in("shared", shared, "state:pool"):
        name = "client" if isinstance(each, str) and each.strip().lower() == "client" else carrier(each)
        if name is None:
            raise ValueError(
                'shared takes "state:name", "scope:name", "context:name", a ContextVar or "client", not'
                f" {each!r}. Headers and cookies go in ignore_headers and ignore_cookies"
            )
        found.append(name)
    return tuple(found)


def _credential(text: str) -> tuple[str, str]:
    place, colon, name = map(str.strip, text.partition(":"))
    place, name = (place.lower(), name) if colon else ("header", place)
    if place == "header" and name.lower() == "cookie":
        return "cookie", "*"
    if place not in ("header", "cookie", "query") or not TOKEN.fullmatch(name.encode(errors="replace")):
        raise ValueError(
            f'credentials takes one name in each string, as in "x-token", "cookie:sessionid" or "query:sig",'
            f" not {text!r}"
        )
    return place, name if place == "cookie" else name.lower()
