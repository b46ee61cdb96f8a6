"""The routes of a Starlette or FastAPI app, as one list in the order that its routers try them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import ismethod
from typing import Any

from starlette.applications import Starlette
from starlette.convertors import Convertor
from starlette.routing import Host, Mount, Route, Router, compile_path
from starlette.types import Scope

from asyncguard._http.routing.owner import inside

_PARAMETER = re.compile(r"\{(\w+)(:\w+)?\}")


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
