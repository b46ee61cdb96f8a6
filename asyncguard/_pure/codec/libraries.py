"""Classes of optional libraries. None is imported here: one that is not loaded has no values either."""

import sys
from collections.abc import Callable
from typing import Any

from .shape import Shape, text_shape


def _loaded(path: str) -> type | None:
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else None


def _inherits(cls: type, path: str) -> bool:
    return _loaded(path) in cls.__mro__


def _url_shape(cls: type) -> Shape:
    def build(text: str) -> Any:
        url = cls(text)
        return url if str(url) == text else cls(text, preserve_empty_path=True)

    return text_shape(build)


def _offset_shape(cls: type) -> Shape:
    return Shape(lambda zone: (int(zone.utcoffset(None).total_seconds()),), cls, (int,), frozen=True)


def _integer_shape(cls: type) -> Shape:
    return Shape(lambda number: (int(number),), cls, (int,), frozen=True)


# Tags are stored: never change one. They continue those of the standard types.
_VALUE_TYPES: dict[int, tuple[str, Callable[[type], Shape]]] = {
    64: ("pydantic_core.TzInfo", _offset_shape),
    65: ("pydantic_core.Url", _url_shape),
    66: ("pydantic_core.MultiHostUrl", _url_shape),
    67: ("pydantic.types.ByteSize", _integer_shape),
    68: ("asyncpg.pgproto.pgproto.UUID", text_shape),
}

# Ordinary Python classes around one of the above or a string, which are stored as records are.
_WRAPPERS = (
    "pydantic.types._SecretBase",
    "pydantic.networks._BaseUrl",
    "pydantic.networks._BaseMultiHostUrl",
    "pydantic.networks.NameEmail",
)


def value_type(tag: int) -> type | None:
    return _loaded(_VALUE_TYPES[tag][0]) if tag in _VALUE_TYPES else None


def tagged_value_shape(cls: type) -> tuple[int, Shape] | None:
    for tag, (path, make_shape) in _VALUE_TYPES.items():
        if _loaded(path) is cls:
            return tag, make_shape(cls)
    return None


def is_wrapper(cls: type) -> bool:
    return any(_inherits(cls, path) for path in _WRAPPERS)


def is_pydantic_model(cls: type) -> bool:
    return _inherits(cls, "pydantic.main.BaseModel") and hasattr(cls, "__pydantic_fields_set__")


def generic_arguments(cls: type) -> tuple[Any, ...]:
    """The `User` of pydantic's `Page[User]`, which is a class and not an alias."""
    return tuple(getattr(cls, "__pydantic_generic_metadata__", {}).get("args", ()))


def is_orm_mapped(cls: type) -> bool:
    mapped_by_sqlalchemy = any("_sa_class_manager" in vars(base) for base in cls.__mro__)
    return mapped_by_sqlalchemy or _inherits(cls, "django.db.models.base.Model")
