"""The named values that make up a dataclass, or an attrs, msgspec or pydantic object."""

import dataclasses
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=1024)
def declared_fields(cls: Any) -> tuple[str, ...] | None:
    """The names of a record's fields, or None if the class is not a record."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    if hasattr(cls, "__struct_fields__"):
        return tuple(cls.__struct_fields__)
    if hasattr(cls, "__pydantic_validator__") and hasattr(cls, "model_fields"):
        return tuple(cls.model_fields)
    return None


def state_of(value: object, declared: tuple[str, ...] = ()) -> dict[str, Any]:
    """Everything that can tell two instances apart, including what `__post_init__` or a subclass set."""
    cls = type(value)
    state = {name: getattr(value, name) for name in declared}
    for name, item in getattr(value, "__dict__", {}).items():
        if name not in state and not _is_bookkeeping(cls, name):
            state[name] = item
    if hasattr(cls, "__pydantic_validator__"):
        state.update(getattr(value, "__pydantic_extra__", None) or {})
        state.update(getattr(value, "__pydantic_private__", None) or {})
    return state


def _is_bookkeeping(cls: type, name: str) -> bool:
    # A descriptor's entry, such as a `cached_property`, appears on first use and would change the key.
    return name.startswith(("__", "_sa_")) or hasattr(getattr(cls, name, None), "__get__")
