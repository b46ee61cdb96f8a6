"""Starlette responses as values: which may be stored, and the shape of one that holds its whole body."""

import gc
import re
import sys
from collections.abc import Iterator
from typing import Any

from asyncguard._codec.contract import Shape, Unencodable, name_of
from asyncguard._codec.libraries import library_names
from asyncguard._codec.sizing import SHARED

_PARTS = ("status_code", "raw_headers", "body")
# Any other tells of a failure, which should not last, or answers one request's conditions.
_STATUSES = frozenset({*range(200, 400), 404, 410}) - {206, 304}
_RESTRICTION = re.compile(rb"\b(?:private|no-store)\b", re.IGNORECASE)


def is_whole_response(cls: type) -> bool:
    """One that streams, or reads a file, has a `__call__` of its own."""
    is_response = hasattr(cls, "init_headers") and "starlette.Response" in library_names(cls)
    return is_response and sum("__call__" in vars(base) for base in cls.__mro__) == 1


def check_responses_in(value: object, *, is_copied: bool) -> None:
    """Raises `Unencodable` if the value is or holds a response that its callers must not share."""
    for response in _responses_in(value):
        if not is_copied:
            raise Unencodable(name_of(type(response)), "middleware may add a cookie to it; remove copy=False")
        _check(response)


def _responses_in(value: object) -> Iterator[object]:
    if (module := sys.modules.get("starlette.responses")) is None:
        return
    seen: dict[int, object] = {}
    level = [value]
    while new := {id(each): each for each in filter(gc.is_tracked, level) if id(each) not in seen}:
        seen |= new
        yield from (each for each in new.values() if issubclass(type(each), module.Response))
        level = gc.get_referents(*(each for each in new.values() if not issubclass(type(each), SHARED)))


def response_shape(cls: type) -> Shape:
    def split(response: Any) -> tuple[Any, ...]:
        _check(response)
        rest = {name: item for name, item in vars(response).items() if name not in (*_PARTS, "_headers")}
        return int(response.status_code), list(response.raw_headers), bytes(response.body), rest

    def build(*parts: Any) -> Any:
        response: Any = object.__new__(cls)
        vars(response).update(zip(_PARTS, parts, strict=False), **parts[-1])
        return response

    return Shape(split, build, (int, list, bytes, dict), part_names=(*_PARTS, "attributes"))


def _check(response: Any) -> None:
    if obstacle := _obstacle(response):
        raise Unencodable(name_of(type(response)), obstacle)


def _obstacle(response: Any) -> str | None:
    if response.background is not None:
        return "it has a background task, which a hit would not run"
    for name, value in response.raw_headers:
        if name.lower() == b"set-cookie":
            return "it sets a cookie, which is for one client alone"
        if name.lower() == b"cache-control" and _RESTRICTION.search(value):
            return "its Cache-Control says private or no-store; cache the data that it is made from"
        if name.lower().startswith(b"content-security-policy") and b"'nonce-" in value.lower():
            return "its Content-Security-Policy has a nonce, which must differ for each response"
    return None if response.status_code in _STATUSES else f"its status is {response.status_code:d}"
