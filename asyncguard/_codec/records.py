"""Which classes are records or enums, their shapes, and the fingerprints that name them in a payload."""

import dataclasses
import sys
from collections.abc import Callable
from enum import Enum, Flag
from functools import cached_property, partial
from hashlib import blake2b
from typing import Annotated, Any, Literal, get_origin

from msgspec import Struct
from msgspec.structs import astuple

from asyncguard._annotations import UNIONS, forward_text, own_annotations, type_arguments
from asyncguard._codec import libraries
from asyncguard._codec.contract import Shape, Unencodable, Unsupported, name_of
from asyncguard._codec.instances import instance_shape, slots_of
from asyncguard._codec.responses import is_whole_response, response_shape

# Each gives the plain value of an instance of a subclass, and runs none of that class's code.
_SCALARS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
}


def field_names(cls: Any) -> list[str] | None:
    """The fields of a record or the members of an enum; `None` for any other class."""
    if issubclass(cls, Enum):
        return list(cls.__members__)
    if issubclass(cls, tuple):
        return list(cls._fields) if hasattr(cls, "_fields") else None
    if issubclass(cls, Struct):
        return list(cls.__struct_fields__)
    if libraries.is_pydantic_model(cls):
        return list(cls.model_fields)
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    return [] if libraries.is_wrapper(cls) else None


def stored_fields(cls: type) -> list[str] | None:
    """Also for classes that are stored under a fingerprint, but are no records to a key."""
    if (names := field_names(cls)) is not None:
        return names
    is_object_id = "bson.ObjectId" in libraries.library_names(cls)  # such as Beanie's
    return [] if is_object_id or is_whole_response(cls) or _scalar_base(cls) else None


def fingerprint(cls: type) -> bytes:
    """A digest of the class's name and fields, the same in every process until one of them changes."""
    names = field_names(cls) or []
    if issubclass(cls, Enum):
        lines = [f"{name}={_describe(cls[name].value, literal=True)}" for name in names]
    else:
        declared = {name: hint for base in cls.__mro__[::-1] for name, hint in own_annotations(base).items()}
        private = sorted(getattr(cls, "__private_attributes__", ()))
        lines = [f"{name}:{_describe(declared.get(name, Any))}" for name in [*names, *private]]
        lines += [name for name in slots_of(cls) if name not in names]
        lines += [_describe(argument, qualified=True) for argument in libraries.generic_arguments(cls)]
    return blake2b("\n".join([name_of(cls), *lines]).encode(errors="replace"), digest_size=8).digest()


def _describe(hint: Any, *, qualified: bool = False, literal: bool = False) -> str:
    """Text for an annotation that, unlike its repr, holds no address and suits every Python version."""
    if literal:
        if isinstance(hint, Enum):
            return str(hint.name)
        return repr(hint) if type(hint) in (str, bytes, int, float, bool) else type(hint).__name__
    if (text := forward_text(hint)) is not None:
        return text
    if isinstance(hint, type) and get_origin(hint) is None:
        return name_of(hint) if qualified else hint.__name__
    origin = get_origin(hint)
    if origin is None:
        return "NoneType" if hint is None else str(getattr(hint, "__name__", "_"))
    arguments = [
        _describe(item, qualified=qualified, literal=origin is Literal) for item in type_arguments(hint)
    ]
    if origin is Annotated:
        return arguments[0]
    if origin in UNIONS or origin is Literal:
        # typing's cache gives back whichever order the process happened to write first.
        return "|".join(sorted(arguments))
    return f"{_describe(origin, qualified=qualified)}[{','.join(arguments)}]"


def record_shape(cls: type) -> Shape:
    libraries.refuse_orm_row(cls)
    names = stored_fields(cls)
    if names is None:
        error = Unsupported if libraries.may_be_shared(cls) else Unencodable
        raise error(name_of(cls), f"it is not a supported type; return {libraries.what_to_return(cls)}")
    if issubclass(cls, Flag):
        return Shape(lambda flags: (flags._value_,), cls, (int,), frozen=True)
    if issubclass(cls, Enum):
        return _enum_shape(cls)
    if issubclass(cls, tuple):
        return _named_tuple_shape(cls, len(names))
    if issubclass(cls, Struct):
        return _struct_shape(cls, names)
    if is_whole_response(cls):
        return response_shape(cls)
    if not names and (scalar := _scalar_base(cls)):
        return _scalar_shape(cls, scalar)
    if any(_keeps_hidden_state(base) for base in cls.__mro__):
        raise Unencodable(name_of(cls), "it inherits from a built-in type that has state of its own")
    return instance_shape(cls, names, object.__new__, frozen=_is_frozen(cls))


def is_module_level(cls: type) -> bool:
    found: Any = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is cls


def same_named_classes(cls: type) -> list[type]:
    """The other classes of this name and base, as a factory makes."""
    siblings: list[type] = type.__subclasses__(cls.__bases__[0])
    alike = [other for other in siblings if other is not cls and other.__qualname__ == cls.__qualname__]
    return [other for other in alike if not is_replaced_by_slots(other, siblings)]


def is_replaced_by_slots(cls: type, siblings: list[type]) -> bool:
    """slots=True replaces a class, and the original lingers until it is collected."""
    return "__slots__" not in vars(cls) and any(
        other.__qualname__ == cls.__qualname__ and "__slots__" in vars(other) for other in siblings
    )


def _enum_shape(cls: type[Enum]) -> Shape:
    members = dict(cls.__members__)

    def split(member: Enum) -> tuple[str]:
        if members.get(member._name_) is not member:
            raise Unencodable(name_of(cls), "`_missing_` made up this member; return its value")
        return (member._name_,)

    return Shape(split, members.__getitem__, frozen=True)


def _struct_shape(cls: type[Struct], names: list[str]) -> Shape:
    is_positional = cls.__match_args__ == cls.__struct_fields__
    if is_positional and not hasattr(cls, "__post_init__") and not cls.__struct_config__.dict:
        return Shape(astuple, cls, frozen=_is_frozen(cls), part_names=tuple(names))
    # object.__new__ refuses a Struct, and each of msgspec's own ways to make one runs __post_init__.
    from ctypes import PYFUNCTYPE, c_ssize_t, py_object, pythonapi

    allocate = PYFUNCTYPE(py_object, py_object, c_ssize_t)(("PyType_GenericAlloc", pythonapi))
    return instance_shape(cls, names, lambda struct: allocate(struct, 0), frozen=_is_frozen(cls))


def _scalar_base(cls: type) -> type | None:
    """Of a subclass that adds no slots, such as Django's `SafeString`."""
    built_in = [base for base in cls.__mro__ if _keeps_hidden_state(base)]
    is_scalar = len(built_in) == 1 and built_in[0] in _SCALARS and built_in[0] is not cls
    return built_in[0] if is_scalar and not slots_of(cls) else None


def _scalar_shape(cls: type, base: Any) -> Shape:
    def split(value: Any) -> tuple[Any]:
        if cls.__dictoffset__ and vars(value):
            raise Unsupported(name_of(cls), "it has attributes besides its value")
        return (_SCALARS[base](value),)

    return Shape(split, partial(base.__new__, cls), (base,), not cls.__dictoffset__, ("value",))


def _keeps_hidden_state(base: type) -> bool:
    return base is not object and type(vars(base).get("__new__")) is type(object.__new__)


def _is_frozen(cls: Any) -> bool:
    options = getattr(cls, "__struct_config__", None) or vars(cls).get("__dataclass_params__")
    # A cached property would hand the same, perhaps mutable, result to every caller.
    caches = any(isinstance(item, cached_property) for base in cls.__mro__ for item in vars(base).values())
    return options is not None and options.frozen and not caches


def _named_tuple_shape(cls: Any, length: int) -> Shape:
    def split(record: Any) -> list[Any]:
        if getattr(record, "__dict__", None):
            raise Unencodable(name_of(cls), "it has attributes besides its fields")
        return list(tuple.__iter__(record))

    def build(*parts: Any) -> Any:
        if len(parts) != length:
            raise ValueError("wrong number of fields")
        return tuple.__new__(cls, parts)

    return Shape(split, build, frozen=not cls.__dictoffset__, part_names=tuple(cls._fields))
