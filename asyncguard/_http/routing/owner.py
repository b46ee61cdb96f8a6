"""Which app a page belongs to, as text that the workers of a service agree on.

Names alone do not tell two services apart, as both may be `main:app`. Nor do paths on disk: they are the
same in most containers, and differ between the releases of one service. So an app is known by its title
and its routes. One with so few routes that another may have the same is known by its source too.
"""

import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

_ENOUGH_ROUTES = 5
# Where middleware, routers, mounts and routes keep what is inside them.
_INNER = ("app", "application", "asgi_app", "router", "original_router", "endpoint", "fn")
_LISTS = ("routes", "route_handlers", "view_functions")
_FRAMEWORKS = frozenset({"asyncguard", "django", "fastapi", "litestar", "quart", "starlette"})


def owner_of(app: object) -> str:
    parts = list(_parts(app, {}))
    names = {text for part in parts for text in _names(part)}
    handlers = {each for part in parts if not inside(part) and (each := _own_function(part))}
    names.update(f"{_module(each)}.{each.__qualname__}" for each in handlers)
    if len(handlers) < _ENOUGH_ROUTES:
        names.update(map(_source, handlers))
    return repr(sorted(names))


def _parts(part: object, seen: dict[int, object]) -> Iterator[object]:
    if id(part) not in seen:
        seen[id(part)] = part
        yield part
        for inner in inside(part):
            yield from _parts(inner, seen)


def inside(part: Any) -> list[object]:
    if isinstance(part, partial):
        return [part.func]
    if inspect.ismethod(part) and part.__name__ in ("__call__", "asgi_app"):
        return [part.__self__]
    if inspect.isroutine(part) or isinstance(part, type):
        # Middleware that is a function holds its app in its closure.
        cells = inspect.getclosurevars(part).nonlocals if _takes_scope(part) else {}
        return [cells[name] for name in _INNER if callable(cells.get(name))]
    found = [each for name in _INNER if callable(each := getattr(part, name, None))]
    for name in _LISTS:
        items = getattr(part, name, None)
        found += items.values() if isinstance(items, dict) else items if isinstance(items, list) else ()
    return found


def _takes_scope(part: Any) -> bool:
    return inspect.isfunction(part) and part.__code__.co_varnames[:1] == ("scope",)


def _names(part: object) -> list[str]:
    # A FastAPI router knows its app by this name.
    titled = getattr(part, "dependency_overrides_provider", part)
    names = [getattr(part, "path", None), getattr(titled, "title", None)]
    if any(cls.__module__ == "django.core.handlers.asgi" for cls in type(part).__mro__):
        settings = sys.modules["django.conf"].settings
        urls = sys.modules["django.urls"].get_resolver().url_patterns
        names += [str(settings.ROOT_URLCONF), *settings.INSTALLED_APPS, *(str(url.pattern) for url in urls)]
    return [name for name in names if isinstance(name, str)]


def _own_function(part: Any) -> Any:
    """The function or class that answers requests, unless a framework supplies it."""
    handler = inspect.unwrap(getattr(part, "__func__", part)) if inspect.isroutine(part) else part
    if not (inspect.isfunction(handler) or isinstance(handler, type)):
        handler = type(handler)
    return None if _module(handler).partition(".")[0] in _FRAMEWORKS else handler


def _module(handler: Any) -> str:
    """Without its package. A script is `__main__` to one server, and has its file's name to another."""
    name = str(handler.__module__)
    if name in ("__main__", "__mp_main__"):
        return inspect.getmodulename(_file(handler)) or "__main__"
    return name if name.partition(".")[0] in _FRAMEWORKS else name.rpartition(".")[2]


def _file(handler: Any) -> str:
    if code := getattr(handler, "__code__", None):
        return str(code.co_filename)
    return getattr(sys.modules.get(handler.__module__), "__file__", None) or ""


def _source(handler: Any) -> str:
    """Its whole file, for the constants in it; and its own, which tell it from a namesake there."""
    constants = handler.__code__.co_consts if inspect.isfunction(handler) else ()
    texts = [repr(each) for each in constants if isinstance(each, str | bytes)]
    return "".join([*linecache.getlines(_file(handler)), *texts])
