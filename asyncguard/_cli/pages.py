"""The stored copies of a page. Their keys are digests, so they are found by the tag of their path."""

import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec import msgpack

from asyncguard._cache import Cache
from asyncguard._cli import entries
from asyncguard._cli.output import counted, print_json, print_rows
from asyncguard._cli.shared import Failure, advice_if_mistyped, look_up
from asyncguard._codec import Undecodable
from asyncguard._core.context.partition import ANY_PARTITION
from asyncguard._core.stats.inspection import EntryInfo
from asyncguard._core.tags import path_tag
from asyncguard._http.rules.stored import Page, PageCodec, Unshared
from asyncguard._http.section import PAGES, Asked
from asyncguard._keys.ids import path_forms

_IN_EVERY_KEY = "http:"
_PAGE_KEY = re.compile(r"http:[0-9a-f]{32}")
_MOST_ASKED = 5000
_MOST_DIFFERENCES = 5
_BEGINNING = 2048  # of an entry. A page's own paths are among its first tags
_HOST_FIRST = re.compile(r"(localhost|[\w-]+(\.[\w-]+)+|\[[\w:]+\])(:\d+)?/")


class Address(NamedTuple):
    host: str
    path: str
    query: str

    @property
    def paths(self) -> set[str]:
        """Those that `invalidate_path` would drop."""
        return {form for path in (self.path, unquote(self.path)) for form in path_forms(path)}

    def distance_to(self, asked: Asked | None) -> tuple[bool, bool, int, int]:
        """Least for the likeliest copy. Its rule may ignore some of this query."""
        if asked is None:
            return True, True, 0, 0
        ours, theirs = ({*query.split("&")} - {""} for query in (self.query, asked.query))
        return False, self.host not in ("", asked.host), len(theirs - ours), len(ours - theirs)


class Copy(NamedTuple):
    info: EntryInfo
    page: Page
    asked: Asked | None = None  # if a running process remembers
    selected_by: Asked | None = None


def address_in(text: str) -> Address | None:
    text = text.strip().partition("#")[0]
    if text.startswith("/"):
        path, _, query = text.partition("?")
        return Address("", path, query)
    if text.lower().startswith(("http://", "https://")):
        url = urlsplit(text)
        return Address(url.netloc.rpartition("@")[2].lower(), url.path or "/", url.query)
    return address_in(f"http://{text}") if _HOST_FIRST.match(text) else None


def as_copy(info: EntryInfo) -> Copy | None:
    if not _page_key(info.key) or not info.paths or info.value is None:
        return None
    try:
        return Copy(info, PageCodec().decode(info.value, info.key))
    except Undecodable:
        return None


async def show(cache: Cache, address: Address, most: int, wait: float, json: bool) -> None:
    paths, copies = address.paths, list[Copy]()
    keys = await _keys(cache, paths)
    known: Mapping[str, Asked] = {}
    if len(keys) > most:
        known = await _requests(cache, map(_page_key, keys[:_MOST_ASKED]), wait)
        keys.sort(key=lambda key: address.distance_to(known.get(_page_key(key))))
    while keys and len(copies) < most:
        copy = as_copy(await entries.read(cache, keys.pop(0)))
        if copy is not None and _is_own(copy.info.paths[0], paths):
            copies.append(copy)
    if not copies:
        advice = await advice_if_mistyped(cache) or (
            "It has not been asked for, has expired or cannot be stored: `asyncguard stats` and the"
            " response's Cache-Status header say why requests go past the cache"
        )
        raise Failure(
            f"no copy of {address.path} is stored in the namespace {cache._engine.options.namespace}."
            f" {advice}"
        )
    copies = await _with_requests(cache, copies, wait)
    copies.sort(key=lambda copy: (address.distance_to(copy.asked), copy.info.age))
    _print(address, copies, len(keys), _differences(known.values()), json)


def _differences(requests: Iterable[Asked]) -> dict[str, int]:
    """The parts of these requests that have the most values, and how many each has."""
    values: defaultdict[str, set[str]] = defaultdict(set)
    for asked in requests:
        values["host"].add(asked.host)
        for pair in filter(None, asked.query.split("&")):
            name, has_value, _ = pair.partition("=")
            values[f"query:{name}" if has_value else "query"].add(pair)
        for header in asked.headers:
            values[f"header:{header.partition(':')[0]}"].add(header)
    counts = Counter({name: len(each) for name, each in sorted(values.items()) if len(each) > 1})
    return dict(counts.most_common(_MOST_DIFFERENCES))


async def _with_requests(cache: Cache, copies: list[Copy], wait: float) -> list[Copy]:
    digests = [(_page_key(copy.info.key), getattr(copy.page, "selector", "")) for copy in copies]
    known = await _requests(cache, chain(*digests), wait)
    return [
        copy._replace(asked=known.get(key), selected_by=known.get(selector))
        for copy, (key, selector) in zip(copies, digests, strict=True)
    ]


async def _requests(cache: Cache, digests: Iterable[str], wait: float) -> Mapping[str, Asked]:
    return ChainMap(*await look_up(cache, PAGES, set(digests), dict[str, Asked], wait))


def _page_key(key: str) -> str:
    """Without the partition before it, and what sets a variant apart after it."""
    return found[0] if (found := _PAGE_KEY.search(key)) else ""


def _print(
    address: Address, copies: list[Copy], left_out: int, differences: dict[str, int], json: bool
) -> None:
    path = address.path
    if json:
        documents = list(map(_document, copies))
        print_json({"path": path, "copies": documents, "left_out": left_out, "differences": differences})
        return
    more = f" Raise --most to see {left_out:,} more." if left_out else ""
    print_rows([[f"{counted(len(copies), 'copy', 'copies')} of {path}.{more}"]])
    if address.query and (best := copies[0].asked) and any(address.distance_to(best)[2:]):
        print_rows([["None is known to have exactly this query, though a rule may ignore a part of it."]])
    if parts := [f"{name} ({count:,} values)" for name, count in differences.items()]:
        print_rows([[f"They differ in {', '.join(parts)}."]])
    for copy in copies:
        print_rows([[""], *_rows(copy)])


async def show_copy(cache: Cache, copy: Copy, wait: float, json: bool) -> None:
    [copy] = await _with_requests(cache, [copy], wait)
    if json:
        print_json(_document(copy))
    else:
        print_rows(_rows(copy))


async def _keys(cache: Cache, paths: set[str]) -> list[str]:
    """In every partition, unless the command was given one."""
    tenant, found = cache._engine.prefix(), set()
    tags: dict[str, list[bytes]] = {}  # by partition, as they are written in an entry
    async with cache._backend.survey() as server:
        async for key, beginning in server.beginnings(_IN_EVERY_KEY, _BEGINNING):
            before = key.rpartition(_IN_EVERY_KEY)[0]
            partition = before[: before.find(":") + 1]
            if partition not in tags:
                tags[partition] = [msgpack.encode(path_tag(partition, path)) for path in paths]
            is_wanted = not tenant or partition in (tenant, ANY_PARTITION)
            if is_wanted and any(tag in beginning for tag in tags[partition]):
                found.add(key)
    return sorted(found)


def _is_own(first_path: str, paths: set[str]) -> bool:
    """A page also carries the paths of pages inside it. Its own come first, and differ only by a mount."""
    return any(own.endswith(path) or path.endswith(own) for own in path_forms(first_path) for path in paths)


def _contents(page: Page) -> dict[str, Any]:
    if isinstance(page, Unshared):
        return {"not_shared": page.reason}
    return {
        "status": page.status,
        "headers": [(name.decode("latin-1"), value.decode("latin-1")) for name, value in page.headers],
        "varies_on": [name.decode("latin-1") for name in page.vary],
        "body_size": len(page.body),
        "reusable": page.is_reusable,
    }


def _request(copy: Copy) -> dict[str, Any]:
    asked = copy.asked
    return {
        "url": asked and f"{asked.scheme}://{asked.host}{asked.path}{asked.query and '?'}{asked.query}",
        "rule": asked and asked.rule,
        "request_headers": sorted({*chain(*(each.headers for each in (asked, copy.selected_by) if each))}),
        "personal": asked and asked.is_personal,
    }


def _document(copy: Copy) -> dict[str, Any]:
    entry = entries.document(copy.info)
    del entry["value"], entry["absent"]
    return _request(copy) | entry | _contents(copy.page)


def _rows(copy: Copy) -> list[tuple[str, str]]:
    request, page = _request(copy), _contents(copy.page)
    heading = [
        ("url", request["url"] or "not known: no running process remembers its host and query"),
        *entries.listed("asked with", request["request_headers"]),
        ("kept for", "one user or tenant" if request["personal"] else ""),
        ("kept aside", "another app or version has this page's first key" if " " in copy.info.key else ""),
        ("rule", request["rule"]),
    ]
    if reason := page.get("not_shared"):
        contents = [("not shared", f"{reason}. This is a note, not a response: each request goes to the app")]
    else:
        contents = [
            ("status", str(page["status"])),
            ("remark", "" if page["reusable"] else "it was never fresh, so each request asks the app"),
            ("varies on", ", ".join(page["varies_on"])),
            *entries.listed("headers", [f"{name}: {value}" for name, value in page["headers"]]),
        ]
    return [row for row in heading if row[1]] + entries.rows(copy.info, contents)
