"""What every decorated function has: its keys, and the methods that act on its entries."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar, Self

from asyncguard._annotations import resolve_annotations, signature_of
from asyncguard._bloom.public import filter_of
from asyncguard._core.context.choices import Choices
from asyncguard._core.request import Purpose, Request
from asyncguard._core.stats import inspection
from asyncguard._core.stats.inspection import EntryInfo
from asyncguard._core.store import Change, Member
from asyncguard._core.tags import Tags
from asyncguard._core.variants import Terms, TermsByVariant
from asyncguard._functions.loader import Args, Kwargs, Loader
from asyncguard._functions.wrappers import is_async
from asyncguard._keys import KeyPlan
from asyncguard._keys.escaping import shorten
from asyncguard._keys.ids import usual_forms
from asyncguard._sync.bridge import Blocking
from asyncguard._tokens import tick


class Entries:
    """The entries of one function."""

    # name -> whether it takes the function's own arguments, and not just those in the key
    METHODS: ClassVar[dict[str, bool]] = {"key": False, "invalidate": False, "inspect": False}
    recipe: tuple[Any, Callable[[], Any]]  # its wrapper, and what gives its decorator again

    def __init__(self, func: Callable[..., Any], plan: KeyPlan, loader: Loader) -> None:
        self.func = func
        self.plan = plan
        self.loader = loader
        self.policy = loader.policy
        self.engine = loader.engine
        self.terms_by_variant = TermsByVariant(loader.terms)
        self.is_async = is_async(func)
        self._filter = filter_of(self.engine, self.policy.options.bloom)

    def __repr__(self) -> str:
        return f"<cached function {self.policy.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """joblib sends a script's function to a worker as its code and attributes, which lead here."""
        return _decorate_again, (*self.recipe, self.func)

    def key(self, /, *args: Any, **kwargs: Any) -> str:
        """Give an entry's key, without the namespace and partition. Takes the arguments in the key."""
        args, kwargs = self.plan.key_arguments(args, kwargs)
        return self.plan.key(*args, **kwargs)

    async def invalidate(self, /, *args: Any, **kwargs: Any) -> bool:
        """Drop an entry everywhere, and add its id to the filter. Takes the arguments in the key.

        Returns True once Redis has it, and False if it is queued because Redis is away.

        Defaults do not apply, as leaving out `page` would silently drop page 1 alone. A list of ids drops
        each of them, where the parameter takes one value or has no annotation. The entry of the list itself
        goes too. If lists for parameters with no annotation make over 1,000 combinations, or a `range` is
        that long, the whole function is cleared.
        """
        args, kwargs = self.plan.key_arguments(args, kwargs)
        changes, tiers = self.changes(args, kwargs), self.engine.tiers
        if self.plan.targets.has_wildcard(args, kwargs) and not await tiers.is_real(
            [change for change in changes if change.kind == "key"]
        ):
            raise ValueError(
                f'{self.policy.name}.invalidate() takes no "*". Pass an id or a list of ids, or call clear().'
            )
        return await tiers.change(changes)

    async def inspect(self, /, *args: Any, **kwargs: Any) -> EntryInfo:
        """Describe an entry without loading it. Takes the arguments in the key.

        If the key has several values, it describes the first that was stored for the function's `version`.
        """
        key = self.engine.prefix() + self.key(*args, **kwargs)
        return await inspection.inspect(self.engine.reader, self.policy, key)

    async def clear(self) -> bool:
        """Drop all the function's entries, in every partition. Returns as `invalidate` does."""
        return await self.engine.invalidate_tags(self.policy.tags[-1:])

    def join(self, args: Args, kwargs: Kwargs) -> Choices:
        """Make the caller a part of the transactions of this call, and give what its sessions have chosen."""
        loader = self.loader
        values = () if self.plan.takes_only_values else (*args, *kwargs.values())
        return loader.choices(values and loader.databases.join_transactions(values))

    def whole_key(self, args: Args, kwargs: Kwargs) -> str:
        return self.engine.prefix() + self.plan.key(*args, **kwargs)

    def tags(self, args: Args, kwargs: Kwargs) -> Tags:
        if self.plan.tags is None:
            return self.policy.tags
        return self.policy.tags + self.engine.tags(self.plan.tags(*args, **kwargs))

    def member(self, args: Args, kwargs: Kwargs) -> Member | None:
        filter, member = self._filter, self.plan.member
        return filter.member(member(*args, **kwargs)) if filter and member else None

    def terms(self, args: Args, kwargs: Kwargs, choices: Choices | None = None) -> Terms:
        both = self.plan.key_and_variant
        terms = self.loader.terms if both is None else self.terms_by_variant[both(*args, **kwargs)[1]]
        return self.loader.terms_under(self.join(args, kwargs) if choices is None else choices, terms)

    def request(
        self, key: str, args: Args, kwargs: Kwargs, purpose: Purpose, choices: Choices | None = None
    ) -> Request:
        return Request(
            self.policy,
            key,
            self.tags(args, kwargs),
            self.member(args, kwargs),
            tick(),
            self.terms(args, kwargs, choices),
            purpose,
        )

    def additions(self, args: Args, kwargs: Kwargs) -> list[Change]:
        member = self.member(args, kwargs)
        return self._filter.additions(member[1]) if self._filter and member else []

    def changes_of_call(self, args: Args, kwargs: Kwargs) -> list[Change]:
        """For the entry that a call with these arguments reads."""
        change = self.policy.invalidation(self.whole_key(args, kwargs))
        return [change] if self._filter is None else [*self.additions(args, kwargs), change]

    def changes(self, args: Args, kwargs: Kwargs) -> list[Change]:
        """For each id of a list, and each spelling of an id. Takes what `key_arguments` gives."""
        plan, invalidation = self.plan, self.policy.invalidation
        if plan.targets.is_exact(args, kwargs) and not plan.reads_attributes:
            return self.changes_of_call(args, kwargs)
        calls, prefix = plan.targets.calls(args, kwargs), self.engine.prefix()
        keys = [plan.key(*args, **kwargs) for call in calls for args, kwargs in plan.targets.spellings(*call)]
        if plan.reads_attributes:  # which cannot be replaced in the argument, so respell its text
            keys = [shorten(form) for key in keys for form in usual_forms(key)]
        additions = [change for call in calls for change in self.additions(*call)]
        the_rest = [Change("tag", self.policy.tags[-1])] if plan.targets.are_too_many(args, kwargs) else []
        return [*additions, *the_rest, *(invalidation(prefix + key) for key in dict.fromkeys(keys))]

    def equip(self, wrapper: Any, blocking: "BlockingEntries", *, is_classmethod: bool) -> Any:
        """Give the wrapper the function's looks, and these methods."""
        functools.update_wrapper(wrapper, self.func)
        resolve_annotations(wrapper, self.func)
        for name in (*self.METHODS, "clear"):
            setattr(wrapper, name, getattr(self if self.is_async else blocking, name))
        wrapper.sync = blocking
        if not self.plan.is_method:
            return wrapper
        bound = {name for name, takes_all in self.METHODS.items() if takes_all or self.plan.binds_self}
        return Method._around(wrapper, frozenset(bound), is_classmethod)


def _decorate_again(received: Any, decorator: Callable[[], Any], func: Any) -> Entries:
    """`received` is the wrapper as it has arrived: without the constants that tie it to a process."""
    entries: Entries = decorator()(func).sync._entries
    wrapper, _ = entries.recipe
    received.__code__ = wrapper.__code__
    received.__globals__.update(wrapper.__builtins__)
    return entries


class BlockingEntries(Blocking):
    """A cached function and its methods, for callers that cannot await."""

    def __init__(self, entries: Entries, wrapper: Callable[..., Any]) -> None:
        super().__init__(entries.engine, entries)
        self._entries = entries
        self._wrapper = wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._entries, self._wrapper)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the cached function, and block until it has its value."""
        if self._entries.is_async:
            return self._wait_for_loader(self._wrapper, *args, **kwargs)
        return self._wrapper(*args, **kwargs)

    def key(self, /, *args: Any, **kwargs: Any) -> str:
        """Give an entry's key, without the namespace and partition. Takes the arguments in the key."""
        return self._entries.key(*args, **kwargs)

    def invalidate(self, /, *args: Any, **kwargs: Any) -> bool:
        """Drop an entry everywhere, and add its id to the filter. Takes the arguments in the key.

        Returns True once Redis has it, and False if it is queued because Redis is away.
        """
        return self._wait(self._entries.invalidate(*args, **kwargs))

    def inspect(self, /, *args: Any, **kwargs: Any) -> EntryInfo:
        """Describe an entry without loading it. Takes the arguments in the key."""
        return self._wait(self._entries.inspect(*args, **kwargs))

    def clear(self) -> bool:
        """Drop all the function's entries, in every partition. Returns as `invalidate` does."""
        return self._wait(self._entries.clear())

    def _bound_to(self, args: Args, methods: frozenset[str]) -> Self:
        """The same for `obj.get.sync`, whose call and `methods` get the object first."""
        bound = copy.copy(self)
        bound._wrapper = functools.partial(self._wrapper, *args)
        vars(bound).update({name: MethodType(getattr(self, name), *args) for name in methods})
        return bound


class Method(functools.partial[Any]):
    """A cached function in a class. Unlike a plain one, it binds `self` for `obj.get.refresh(42)` too.

    It is a partial so that `inspect` sees the signature, and a coroutine function where there is one.
    """

    @classmethod
    def _around(cls, wrapper: Any, bound_methods: frozenset[str], is_classmethod: bool) -> "Method":
        wrapper._bound_methods, wrapper._is_classmethod = bound_methods, is_classmethod
        # This class has its own, which would hide these, and FastAPI puts them in its schema. With a
        # subclass for each method, binding need not set them.
        looks = {"__doc__": wrapper.__doc__, "__module__": wrapper.__module__}
        wrapper._method_type = type(cls.__name__, (cls,), looks)
        return _method_of(wrapper)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        wrapper: Any = self.func
        if self.args:
            return self
        if wrapper._is_classmethod:
            return type(self)(wrapper, owner)
        return wrapper if instance is None else type(self)(wrapper, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return _method_of, (self.func, *self.args)  # Its subclass has no name to be found by.

    def __getattr__(self, name: str) -> Any:
        wrapper: Any = self.func
        if name == "__signature__":  # or `inspect` would take the wrapper's code for this object's
            return signature_of(functools.partial(wrapper, *self.args))
        if name == "sync" and self.args:
            return wrapper.sync._bound_to(self.args, wrapper._bound_methods)
        found = getattr(wrapper, name)
        return MethodType(found, *self.args) if self.args and name in wrapper._bound_methods else found

    # As for any bound method. FastAPI's dependency_overrides relies on it.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Method) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[int, ...]:
        return (id(self.func), *map(id, self.args))


def _method_of(wrapper: Any, *bound: object) -> Method:
    method: Method = wrapper._method_type(wrapper, *bound)
    return method
