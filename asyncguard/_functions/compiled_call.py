"""The function that `@cache.cached` returns, compiled with the loader's own signature.

A memory hit takes a few hundred nanoseconds, so each Python call on its way would add a fifth. Here it makes
none. One source serves async and plain functions.
"""

from collections.abc import Callable
from string import Template
from typing import Any

from asyncguard._core.context.nesting import FRAME, only_reads
from asyncguard._core.memory import tier as memory
from asyncguard._functions.loader import Loader
from asyncguard._keys.compiler import CallSource
from asyncguard._verify.check import is_chosen

# In the source, each $name stands for a variable or a constant that no parameter can hide.
_BEFORE_THE_KEY = f"""\
$prefix = ""
if $engine.partitions_or_verifies:
    if $may_verify and $is_chosen($engine, $policy):
        return $wait $verify($arguments)
    $prefix = $engine.prefix()
    if $shortcut is not None:
        $shortcut = $prefix, $shortcut
if (
    ($copy := $find($shortcut)) is not None
    and ($current_frame() is None or $only_reads($current_frame(), $shown))
    and {memory.IS_A_HIT}
):
    $next($hits)
    $make = $copy.make
    return $answer($make())"""

_AFTER_THE_KEY = """\
$whole_key, $terms = $prefix + $key, $terms_of_call
if ($make := $recall($whole_key, $terms, $shortcut, $given)) is not None:
    return $answer($make())"""

_RESULT = "$wait $read($whole_key, $terms, $arguments)"
_VARIABLES = ("prefix", "copy", "whole_key", "terms", "make")


def compile_call(
    source: CallSource,
    loader: Loader,
    *,
    is_async: bool,
    takes_only_values: bool,
    terms_by_variant: object,
    recall: Callable[..., Any],
    read: Callable[..., Any],
    verify: Callable[..., Any] | None,
) -> Callable[..., Any]:
    """A call that its shortcut does not answer goes to `recall`, and if that gives None, to `read`."""
    builder, policy = source.builder, loader.policy
    constants = {
        "engine": loader.engine,
        "policy": policy,
        "find": policy.shortcuts.get,
        "hits": policy.counters.memory_hits.counter,
        "memory_module": memory,
        "current_frame": FRAME.get,
        "only_reads": only_reads,
        "next": next,
        "is_chosen": is_chosen,
        "recall": recall,
        "read": read,
        "verify": verify,
    }
    given = builder.constant(
        lambda args, kwargs: loader.databases.join_before_a_hit((*args, *kwargs.values()))
    )
    names = {name: builder.constant(value) for name, value in constants.items()}
    names |= {name: f"_asyncguard_{name}" for name in _VARIABLES}
    names |= {
        "memory": f"{names['engine']}.memory",
        "wait": "await" if is_async else "",
        "may_verify": repr(verify is not None),
        "answer": "" if loader.not_found is None else builder.constant(loader.answer),
        "arguments": builder.arguments(),
        "given": builder.shown or ("()" if takes_only_values else f"{given}({builder.arguments()})"),
        "shown": builder.shown or "()",
        "shortcut": source.shortcut,
        "key": source.key,
        "terms_of_call": builder.constant(loader.terms)
        if source.variant is None
        else f"{builder.constant(terms_by_variant)}[{source.variant}]",
    }
    before, after, result = (
        Template(text).substitute(names) for text in (_BEFORE_THE_KEY, _AFTER_THE_KEY, _RESULT)
    )
    builder.lines[source.key_begins : source.key_begins] = before.splitlines()
    builder.lines += after.splitlines()
    return builder.returning(result, is_async=is_async)
