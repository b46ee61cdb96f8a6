"""The routes of a Starlette or FastAPI app, in the order that they are tried, and what each declares."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from inspect import ismethod, unwrap
from typing import Any
from uuid import UUID

from starlette.applications import Starlette
from starlette.convertors import Convertor
from starlette.requests import HTTPConnection
from starlette.routing import Host, Mount, Route, Router, compile_path
from starlette.types import Scope

from asyncguard._http.routing.owner import inside

_PARAMETER = re.compile(r"\{(\w+)(:\w+)?\}")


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


def route_path(scope: Scope) -> str:
    """The path below the root, as Starlette's routes see it. Only some servers put the root into `path`."""
    path: str = scope["path"]
    found = below(scope.get("root_path") or "", path)
    return path if found is None else found


def below(root: str, path: str) -> str | None:
    return (
        path[len(root) :] if path.startswith(root) and path[len(root) : len(root) + 1] in ("", "/") else None
    )


def without_names(regex: re.Pattern[str]) -> str:
    return re.sub(r"\(\?P<\w+>", "(?:", regex.pattern)


def first_match(patterns: Iterable[str]) -> Callable[[str], int | None]:
    """Finds the index of the first pattern that matches a path, in one match however many there are."""
    groups = [f"(?P<_{index}>{each})" for index, each in enumerate(patterns)]
    indexes: dict[str | None, int] = {f"_{index}": index for index in range(len(groups))}
    match = re.compile("|".join(groups) or "(?!)").match
    return lambda path: indexes[found.lastgroup] if (found := match(path)) else None


@dataclass(frozen=True, eq=False)
class Leaf:
    """Where routing can end: at a route, or at a mount or host in which no route is seen to match."""

    path: str = ""  # with its prefixes
    hosts: tuple[Host, ...] = ()
    layers: tuple[Any, ...] = ()  # the apps and middleware on the way to it
    route: Any = None
    endpoint: Any = None
    methods: frozenset[str] = frozenset()  # empty for all
    dependant: Any = None  # FastAPI's record of its parameters and dependencies
    is_route: bool = True
    is_opaque: bool = False  # a mounted app whose routes cannot be seen

    @cached_property
    def compiled(self) -> tuple[re.Pattern[str], str, dict[str, Convertor[Any]]]:
        return compile_path(self.path)

    def takes(self, method: str) -> bool:
        return not self.methods or method in self.methods

    def parameters(self, path: str) -> dict[str, Any] | None:
        """Its `path_params`, or None if a converter refuses its text."""
        regex, _, converters = self.compiled
        found = regex.match(path)
        assert found is not None
        try:
            return {name: each.convert(found[name]) for name, each in converters.items() if name[:2] != "__"}
        except ValueError:
            return None


def has_router(app: object) -> bool:
    return _way_in(app)[1] is not None


def leaves_of(app: object) -> list[Leaf]:
    """Empty if its routes cannot be seen."""
    layers, router = _way_in(app)
    if router is None:
        return []
    # FastAPI(root_path=) takes its paths with and without that root, which middleware around it is not told.
    roots = [root for each in layers if isinstance(each, Starlette) and (root := vars(each).get("root_path"))]
    return [leaf for root in (*roots, "") for leaf in _leaves(router, Leaf(root.rstrip("/"), layers=layers))]


def _way_in(app: Any) -> tuple[tuple[Any, ...], Router | None]:
    layers: list[Any] = []
    while not any(app is each for each in layers):
        app = app.__self__ if ismethod(app) and isinstance(app.__self__, Router) else app
        if isinstance(app, Router):
            return tuple(layers), app
        layers.append(app)
        inner = [app.router] if isinstance(app, Starlette) else inside(app)
        if len(inner) == 1:
            app = inner[0]
    return tuple(layers), None


def _leaves(router: Router, above: Leaf) -> Iterator[Leaf]:
    for route, effective in _included(router):
        if isinstance(route, Route):
            yield replace(
                above,
                path=_joined(above.path, effective.path),
                route=route,
                endpoint=effective.endpoint,
                methods=frozenset(effective.methods or ()),
                dependant=getattr(effective, "dependant", None),
            )
        elif isinstance(route, Mount | Host):
            layers, inner = _way_in(effective.app)
            here = replace(above, layers=above.layers + layers)
            if isinstance(route, Mount):
                here = replace(here, path=_joined(above.path, effective.path))
            else:
                here = replace(here, hosts=(*above.hosts, effective))
            if inner is not None:
                yield from _leaves(inner, here)
            # A request that has entered it never comes back out to try later routes.
            rest = replace(here, path=_joined(here.path, "/{__rest:path}"), is_route=False)
            yield replace(rest, route=route, endpoint=effective.app, is_opaque=inner is None)


def _included(router: Router) -> Iterator[tuple[Any, Any]]:
    """Each route, and the same with the prefix and dependencies of `include_router`.

    Older FastAPI copies the routes of an included router. Newer FastAPI keeps the router.
    """
    for route in router.routes:
        if (contexts := getattr(route, "effective_route_contexts", None)) is None:
            yield route, route
        else:
            yield from ((each.original_route, each.starlette_route or each) for each in contexts())


def _joined(prefix: str, path: str) -> str:
    """A parameter hides a mount's of the same name. Hidden ones begin with two underscores."""
    names = {name for name, _ in _PARAMETER.findall(path)}

    def renamed(found: re.Match[str]) -> str:
        return f"{{__{len(prefix)}{found[0][1:]}" if found[1] in names else found[0]

    return _PARAMETER.sub(renamed, prefix) + path


def shape(path: str) -> list[str]:
    """Its segments, with "{}" for a parameter and "{*}" for one that spans segments."""
    return _PARAMETER.sub(lambda found: "{*}" if found[2] == ":path" else "{}", path).split("/")


def may_overlap(one: list[str], other: list[str]) -> bool:
    """Whether a path may have both shapes."""
    for ours, theirs in zip(one, other, strict=False):
        if "{*}" in ours + theirs:
            return True
        if ours != theirs and not ("{}" in ours + theirs and ours and theirs):
            return False
    return len(one) == len(other)


def is_more_literal(route: list[str], rule: list[str]) -> bool:
    """Whether the route spells out what the rule has a parameter for, as /items/export does /items/{id}."""
    pairs = zip(route, rule, strict=False)
    return any("{}" in theirs and ours not in (theirs, "{}", "{*}") for ours, theirs in pairs)
