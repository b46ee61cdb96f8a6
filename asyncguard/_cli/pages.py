"""The stored copies of a page. Their keys are digests, so they are found by the tag of their path."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec import msgpack

from asyncguard._cache import Cache
from asyncguard._cli import entries
from asyncguard._cli.options import Failure
from asyncguard._cli.output import counted, print_json, print_rows
from asyncguard._codec import Undecodable
from asyncguard._core.inspection import EntryInfo
from asyncguard._core.partition import ANY_PARTITION
from asyncguard._core.tags import path_tag
from asyncguard._http.rules.stored import Page, PageCodec, Unshared
from asyncguard._keys.ids import path_forms

_IN_EVERY_KEY = "http:"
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


class Copy(NamedTuple):
    info: EntryInfo
    page: Page


class Copies(NamedTuple):
    path: str
    shown: list[Copy]
    left_out: int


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
    if _IN_EVERY_KEY not in info.key or not info.paths or info.value is None:
        return None
    try:
        return Copy(info, PageCodec().decode(info.value, info.key))
    except Undecodable:
        return None


async def find(cache: Cache, address: Address, most: int, wait: float) -> Copies:
    keys, copies, paths = await _keys(cache, address.paths), list[Copy](), address.paths
    while keys and len(copies) < most:
        copy = as_copy(await entries.read(cache, keys.pop(0)))
        if copy is not None and _is_own(copy.info.paths[0], paths):
            copies.append(copy)
    if not copies:
        raise Failure(
            f"no copy of {address.path} is stored in the namespace {cache._engine.options.namespace}."
            " It has expired, or was never stored: `asyncguard stats` and the response's Cache-Status header"
            " say why requests go past the cache"
        )
    return Copies(address.path, sorted(copies, key=lambda copy: copy.info.age or 0), len(keys))


def show(copies: Copies, json: bool) -> None:
    if json:
        print_json(
            {"path": copies.path, "copies": list(map(_document, copies.shown)), "left_out": copies.left_out}
        )
        return
    more = f" {copies.left_out:,} more are left out: raise --most." if copies.left_out else ""
    print_rows([[f"{counted(len(copies.shown), 'copy', 'copies')} of {copies.path}.{more}"]])
    for copy in copies.shown:
        print_rows([[""], *_rows(copy)])


def show_copy(copy: Copy, json: bool) -> None:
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


def _document(copy: Copy) -> dict[str, Any]:
    entry = entries.document(copy.info)
    del entry["value"], entry["absent"]
    return entry | _contents(copy.page)


def _rows(copy: Copy) -> list[tuple[str, str]]:
    page = _contents(copy.page)
    if reason := page.get("not_shared"):
        note = f"{reason}. This is a note, not a response: each request goes to the app"
        return entries.rows(copy.info, [("not shared", note)])
    contents = [
        ("status", str(page["status"])),
        ("remark", "" if page["reusable"] else "it was never fresh, so each request asks the app"),
        ("varies on", ", ".join(page["varies_on"])),
        *entries.listed("headers", tuple(f"{name}: {value}" for name, value in page["headers"])),
    ]
    return entries.rows(copy.info, contents)
