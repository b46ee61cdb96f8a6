"""The shape of a Starlette response that holds its whole body, such as a `JSONResponse`."""

from typing import Any

from asyncguard._codec.contract import Shape, Unencodable, name_of
from asyncguard._codec.libraries import library_names

_PARTS = ("status_code", "raw_headers", "body")
# Any other tells of a failure, which should not last, or answers one request's conditions.
_STATUSES = frozenset({*range(200, 400), 404, 410}) - {206, 304}


def is_response(cls: type) -> bool:
    return hasattr(cls, "init_headers") and "starlette.Response" in library_names(cls)


def is_whole_response(cls: type) -> bool:
    """One that streams, or reads a file, has a `__call__` of its own."""
    return is_response(cls) and sum("__call__" in vars(base) for base in cls.__mro__) == 1


def response_shape(cls: type) -> Shape:
    def split(response: Any) -> tuple[Any, ...]:
        if obstacle := _obstacle(response):
            raise Unencodable(name_of(cls), obstacle)
        rest = {name: item for name, item in vars(response).items() if name not in (*_PARTS, "_headers")}
        return int(response.status_code), list(response.raw_headers), bytes(response.body), rest

    def build(*parts: Any) -> Any:
        response: Any = object.__new__(cls)
        vars(response).update(zip(_PARTS, parts, strict=False), **parts[-1])
        return response

    return Shape(split, build, (int, list, bytes, dict), part_names=(*_PARTS, "attributes"))


def _obstacle(response: Any) -> str | None:
    if response.background is not None:
        return "it has a background task, which a hit would not run"
    if any(name.lower() == b"set-cookie" for name, _ in response.raw_headers):
        return "it sets a cookie, which is for one client alone"
    return None if response.status_code in _STATUSES else f"its status is {response.status_code:d}"
