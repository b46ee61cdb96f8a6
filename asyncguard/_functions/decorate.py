"""Checks a decorator's options and its function, and puts the parts together."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from asyncguard._background.ports import Coordination
from asyncguard._bloom.public import filter_of
from asyncguard._codec import allows_none, learn_return_type
from asyncguard._core.engine import Engine
from asyncguard._core.lifetimes import LifetimeRule
from asyncguard._core.policy import Policy
from asyncguard._functions.cached_many import CachedBatch
from asyncguard._functions.code_version import code_version
from asyncguard._functions.entries import BlockingEntries
from asyncguard._functions.loader import Loader
from asyncguard._functions.not_found import NotFound
from asyncguard._functions.ports import Databases
from asyncguard._functions.sharing import Sharer
from asyncguard._functions.unattended import BlockingFunction, FunctionWithJobs
from asyncguard._keys import BatchKeyPlan, KeyPlan
from asyncguard._options import LoadOptions

_MOST_SHARERS = 100  # code may decorate a closure on every call


class Decorators:
    """Those of one cache. `keys` holds the options `key`, `ignore`, `tags` and `member`."""

    def __init__(
        self,
        engine: Engine,
        databases: Databases,
        coordination: Coordination,
        anew: Callable[[], "Decorators"],
    ) -> None:
        self._anew = anew
        self._engine = engine
        self._databases = databases
        self._coordination = coordination
        self._by_default_key: dict[str, object] = {}
        self._by_template: dict[tuple[str, str], list[Sharer]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return self._anew, ()  # A worker gets a function with each task, and must not take it for a namesake.

    def cached(self, options: LoadOptions, keys: dict[str, Any]) -> Callable[[Any], Any]:
        is_guarded, raises = (
            filter_of(self._engine, options.bloom) is not None,
            NotFound.of(options) is not None,
        )

        def decorator(target: Any) -> Any:
            func = _function_in(target)
            plan = KeyPlan(func, **keys, guarded=is_guarded)
            if is_guarded and not raises and not allows_none(func):
                raise TypeError(
                    f"bloom= answers None for a rejected id, but the return annotation of {_name(func)}"
                    " excludes None: add `| None`, or give not_found="
                )
            loader = self._loader(func, plan, options)
            if plan.is_default:
                self._reserve(plan.scope, func)
            else:
                self._share(keys["key"], func, plan, loader.policy, is_batch=False)
            entries = FunctionWithJobs(func, plan, loader, self._coordination)
            return _equipped(target, entries, BlockingFunction, partial(self.cached, options, keys))

        return decorator

    def cached_many(self, options: LoadOptions, keys: dict[str, Any]) -> Callable[[Any], Any]:
        is_guarded = filter_of(self._engine, options.bloom) is not None
        if options.not_found is not None:
            raise TypeError(
                "cached_many leaves a missing id out of its result, so it has no not_found=: remove it"
            )

        def decorator(target: Any) -> Any:
            func = _function_in(target)
            plan = BatchKeyPlan(func, **keys, guarded=is_guarded)
            loader = self._loader(func, plan.single, options)
            self._share(keys["key"], func, plan.single, loader.policy, is_batch=True)
            entries = CachedBatch(func, plan, loader)
            return _equipped(target, entries, BlockingEntries, partial(self.cached_many, options, keys))

        return decorator

    def _reserve(self, scope: str, func: Callable[..., Any]) -> None:
        name = _name(func)
        if scope in self._by_default_key and _are_namesakes(name, func, self._by_default_key[scope]):
            raise ValueError(f"this cache already has a function named {name}: give each its own key=")
        self._by_default_key[scope] = func

    def _share(
        self, key: str, func: Callable[..., Any], plan: KeyPlan, policy: Policy, *, is_batch: bool
    ) -> None:
        new = Sharer.of(_name(func), func, plan.field_annotations(), policy.terms, is_batch=is_batch)
        sharers = self._by_template.setdefault((plan.scope, str(policy.options.version)), [])
        # A function that is not a closure replaces its namesake: its module has been loaded again.
        others = [each for each in sharers if each.name != new.name or "<" in new.name][-_MOST_SHARERS:]
        for other in others:
            new.check(other, key)
        for other in others:
            new.share_with(other)
        sharers[:] = [*others, new]

    def _loader(self, func: Callable[..., Any], plan: KeyPlan, options: LoadOptions) -> Loader:
        # A reader cannot tell which tags a result would have given. So a scope names the templates of
        # those tags, and an entry that was stored without them is a miss.
        policy = Policy.of(
            _name(func),
            options,
            scopes=(plan.result_tags_name, plan.scope),
            has_late_tags=plan.result_tags is not None,
            trim=LifetimeRule(options).trim,
            audit=filter_of(self._engine, options.bloom),
            default_version=code_version(func, plan.ignored),
        )
        return Loader(self._engine, self._databases, self._engine.register(policy), options, plan.result_tags)


def _function_in(target: Any) -> Callable[..., Any]:
    func: Callable[..., Any] = target.__func__ if isinstance(target, classmethod | staticmethod) else target
    if not callable(func) or isinstance(func, type):
        raise TypeError(f"only a function can be cached, not {type(func).__name__}")
    if inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
        raise TypeError(f"{_name(func)} is a generator, which can be read only once: return a list")
    learn_return_type(func)
    return func


def _are_namesakes(name: str, func: Any, other: Any) -> bool:
    """Two closures, or two wrappers of one function. A module that is loaded again is neither."""
    return "<" in name or (func != other and inspect.unwrap(func) is inspect.unwrap(other))


def _name(func: Callable[..., Any]) -> str:
    module = "__main__" if func.__module__ == "__mp_main__" else func.__module__
    return f"{module}.{getattr(func, '__qualname__', type(func).__qualname__)}"


def _equipped(
    target: Any,
    entries: FunctionWithJobs | CachedBatch,
    blocking: type[BlockingEntries],
    decorator: Callable[[], Any],
) -> Any:
    wrapper = entries.wrapper()
    entries.recipe = wrapper, decorator
    wrapper = entries.equip(
        wrapper, blocking(entries, wrapper), is_classmethod=isinstance(target, classmethod)
    )
    return staticmethod(wrapper) if isinstance(target, staticmethod) else wrapper
