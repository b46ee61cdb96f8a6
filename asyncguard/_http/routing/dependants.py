"""What FastAPI knows of a route: the types of its path parameters, its headers, and its security schemes."""

from collections.abc import Callable, Iterator
from enum import Enum
from inspect import unwrap
from typing import Any
from uuid import UUID

from starlette.requests import HTTPConnection
from starlette.types import Scope


def _tree(dependant: Any) -> Iterator[Any]:
    if dependant is not None:
        yield dependant
        for each in dependant.dependencies:
            yield from _tree(each)


def declared_names(dependant: Any) -> Iterator[bytes]:
    """The headers and cookies that the endpoint and its dependencies take, as `vary` names them."""
    for each in _tree(dependant):
        for field in each.header_params:
            for name in _names(field):
                yield name.lower().encode()
                if getattr(field.field_info, "convert_underscores", True):
                    yield name.lower().replace("_", "-").encode()
        for field in each.cookie_params:
            yield from (f"cookie:{name}".encode() for name in _names(field))


def _names(field: Any) -> list[str]:
    """A parameter may be a model, which stands for its fields."""
    fields = getattr(field.field_info.annotation, "model_fields", None) or {field.name: field}
    aliases = {name: (getattr(each, "validation_alias", None), each.alias) for name, each in fields.items()}
    return [next(each for each in (*aliases[name], name) if isinstance(each, str)) for name in fields]


class Types:
    """Reads path parameters as the endpoint and its dependencies would."""

    def __init__(self, dependant: Any = None) -> None:
        # The endpoint's own come last, and so decide.
        self._fields = [field for each in _tree(dependant) for field in each.path_params][::-1]

    def read(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Raises `ValueError` for a value that its type refuses."""
        typed = dict(parameters)
        for field in self._fields:
            if (name := getattr(field, "validation_alias", None) or field.alias) not in parameters:
                continue
            try:
                value, errors = field.validate(parameters[name], {}, loc=("path", name))
            except Exception as error:  # A validator may raise anything, which is the app's to answer.
                raise ValueError(name) from error
            if errors:
                raise ValueError(name)
            value = value.value if isinstance(value, Enum) else value
            if isinstance(value, int | str | UUID) and not isinstance(value, bool):
                typed[name] = parameters[name] if value == parameters[name] else value
        return typed


class Security:
    """A hit runs no check. So only a request with nothing to check may have one, and only if it may pass."""

    def __init__(self, dependant: Any) -> None:
        calls = (unwrap(getattr(each.call, "func", each.call)) for each in _tree(dependant) if each.call)
        self.schemes = [call for call in calls if _is_scheme(call)]
        # Where a scheme of the app's own looks for its credential cannot be known.
        self.admits_guests = all(
            type(each).__call__.__module__.startswith("fastapi.") and not getattr(each, "auto_error", True)
            for each in self.schemes
        )

    def must_check(self, scope: Scope) -> bool:
        return not self.admits_guests or any(_is_presented(each, scope) for each in self.schemes)


def _is_scheme(call: Callable[..., Any]) -> bool:
    return any(cls.__module__ == "fastapi.security.base" for cls in type(call).__mro__)


def _is_presented(scheme: Any, scope: Scope) -> bool:
    request = HTTPConnection(scope)
    if (place := getattr(scheme.model, "in_", None)) is None:
        return "authorization" in request.headers
    attribute = {"header": "headers", "query": "query_params", "cookie": "cookies"}[place.value]
    return scheme.model.name in getattr(request, attribute)
