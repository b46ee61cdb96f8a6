"""A key, tag or path as a user has typed it, and the changes that drop all that it may mean."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from urllib.parse import unquote, urlsplit

from asyncguard._bloom.arithmetic import digests
from asyncguard._bloom.filter import Filter
from asyncguard._core.context.partition import ANY_PARTITION
from asyncguard._core.engine import Engine
from asyncguard._core.store import Change
from asyncguard._core.tags import looks_like_pattern, not_a_pattern, path_tag, user_tag
from asyncguard._keys import spellings
from asyncguard._keys.ids import path_forms, plain_forms


async def invalidate_key(engine: Engine, text: str, literal: bool) -> bool:
    """It may have been pasted from Redis, with its namespace and partition."""
    prefix, namespace = engine.prefix(), engine.options.namespace + ":"
    keys = spellings(text)
    if text.startswith(namespace) and (pasted := text.removeprefix(namespace).removeprefix(prefix)):
        keys |= spellings(pasted)
    named = {text: [Change("key", prefix + key) for key in keys]}
    return await _send(engine, "key", named, literal, _additions(engine, keys))


def _additions(engine: Engine, keys: set[str]) -> list[Change]:
    """As `f.invalidate` does, tell a filter of the id in a key that reads like its function's template."""
    changes = []
    for policy in engine.living_policies():
        if isinstance(filter := policy.audit, Filter):
            *literals, last = map(re.escape, unquote(policy.tags[-1][1:]).split("%s"))
            template = "".join(f"{literal}([^:]+)" for literal in literals) + last
            fits = [found for key in keys if (found := re.fullmatch(template, key))]
            if ids := {unquote(field) for found in fits for field in found.groups()}:
                changes += filter.additions(digests(sorted(ids)))
    return changes


async def invalidate_tags(engine: Engine, names: Iterable[str], literal: bool) -> bool:
    named = {
        name: [
            Change("tag", user_tag(prefix, form))
            for prefix in _prefixes(engine, engine.prefix())
            for form in plain_forms(name)
        ]
        for name in names
    }
    return await _send(engine, "tag", named, literal)


async def invalidate_path(engine: Engine, path: str, literal: bool) -> bool:
    if not isinstance(path, str) or not path.startswith(("/", "http://", "https://")):
        raise ValueError(f'a path begins with "/", as in "/products/42", unlike {path!r}')
    plain = path.partition("?")[0].partition("#")[0] if path.startswith("/") else urlsplit(path).path or "/"
    # Whether "%20" was meant literally cannot be known, and dropping both is harmless.
    changes = path_changes(engine, engine.prefix(), {path, path.partition("?")[0], plain, unquote(plain)})
    return await _send(engine, "path", {plain: changes}, literal)


def path_changes(engine: Engine, prefix: str, paths: Iterable[str]) -> list[Change]:
    forms = sorted({form for path in paths for form in path_forms(path)})
    return [Change("tag", path_tag(each, form)) for each in _prefixes(engine, prefix) for form in forms]


def _prefixes(engine: Engine, own: str) -> tuple[str, ...]:
    """A page whose tenant is not known goes with any tenant's invalidation."""
    return (own,) if engine.partition is None else (own, ANY_PARTITION)


async def _send(
    engine: Engine, kind: str, named: dict[str, list[Change]], literal: bool, first: Sequence[Change] = ()
) -> bool:
    """Send the changes for each name. A pattern raises, but is sent like the others.

    It may be a real tag after all, which a load in another process is about to take from its result.
    """
    patterns = [] if literal else list(filter(looks_like_pattern, named))
    try:
        mistakes = [name for name in patterns if not await engine.tiers.is_real(named[name])]
    except asyncio.CancelledError:  # an invalidation goes out even if its caller leaves
        engine.jobs.spawn(_send(engine, kind, named, True, first))
        raise
    is_delivered = await engine.tiers.change([*first, *chain.from_iterable(named.values())])
    if mistakes:
        raise not_a_pattern(kind, mistakes[0])
    return is_delivered
