"""Writes docs/reference.md from the public docstrings, so that it can be read as plain Markdown too."""

import inspect
import re
from pathlib import Path

import asyncguard
from asyncguard import opentelemetry, prometheus, sqlalchemy, testing

PAGE = Path(__file__).parent.parent / "docs/reference.md"
HEAD = """<!-- Written by scripts/reference.py. Edit the docstrings instead. -->
# Reference

Every public name, with the text that `help()` shows. Import it from `asyncguard`, unless a module is named.
"""
SECTION = re.compile(r"^(Args|Attributes|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
ITEM = re.compile(r"^    (\*{0,2}\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)
MADE_BY_USERS = ("CacheCollector", "CacheMiddleware", "Rule", "SignedPickle")
INSTANCES = {"BloomFilter": "filter", "Watch": "db"}
COLUMNS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}


def table(section):
    rows = [f"| `{name}` | {' '.join(text.split())} |\n" for name, text in ITEM.findall(section[2])]
    return f"| {COLUMNS[section[1]]} | Meaning |\n|---|---|\n{''.join(rows)}"


def signature(thing):
    """Without the annotations, which name private aliases."""
    full = inspect.signature(thing)
    parameters = [each for each in full.parameters.values() if each.name != "self"]
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return str(full.replace(parameters=bare, return_annotation=full.empty))


def entry(level, title, thing, name=None):
    """With a `name`, it shows how the thing is called."""
    wait = "await " if inspect.iscoroutinefunction(thing) else ""
    call = f"`{wait}{name}{signature(thing)}`\n\n" if name else ""
    return f"{'#' * level} {title}\n\n{call}{SECTION.sub(table, inspect.getdoc(thing)).rstrip()}\n"


def members(cls, title, instance):
    for name, member in vars(cls).items():
        if name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property):
            yield entry(3, f"{title}.{name}", member)
        elif inspect.isfunction(member):
            yield entry(3, f"{title}.{name}", member, f"{instance}.{name}")


def cached_functions():
    @asyncguard.Cache().cached(ttl=1)
    async def f(): ...

    yield "## Cached functions\n\nThe methods of a cached function `f`. On a plain function they block.\n"
    for name in (
        "invalidate",
        "clear",
        "refresh",
        "peek",
        "set",
        "keep_warm",
        "refresh_from",
        "key",
        "inspect",
    ):
        yield entry(3, f"f.{name}", getattr(f, name), f"f.{name}")


def described(name, thing, module=""):
    """Users make some things themselves. The rest they are given, and use by their methods."""
    if inspect.isfunction(thing) or name in MADE_BY_USERS:
        yield entry(2, name, thing, module + name)
    else:
        yield entry(2, name, thing)
        yield from members(thing, name, INSTANCES.get(name, name.lower()))


def entries():
    yield entry(2, "Cache", asyncguard.Cache, "Cache")
    yield from members(asyncguard.Cache, "Cache", "cache")
    yield from cached_functions()
    for name in asyncguard.__all__:
        if isinstance(thing := getattr(asyncguard, name), type) and name != "Cache":
            yield from described(name, thing)
    for module in (sqlalchemy, prometheus, opentelemetry, testing):
        for name in module.__all__:
            yield from described(name, getattr(module, name), f"{module.__name__}.")


def text():
    return "\n".join([HEAD, *entries()])


if __name__ == "__main__":
    PAGE.write_text(text())
