"""A cached function in a class."""

import functools
from types import MethodType
from typing import Any

from asyncguard._annotations import signature_of


class Method(functools.partial[Any]):
    """Binds `self` for `obj.get.refresh(42)` too, which a plain function cannot.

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
