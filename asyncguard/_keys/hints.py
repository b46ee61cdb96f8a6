"""What annotations say about parameters, and arguments converted to match. An unresolved one says nothing."""

import inspect
import re
from collections.abc import Callable, Sized
from typing import Annotated, Any, get_args, get_origin
from uuid import UUID

import msgspec

from asyncguard._annotations import UNIONS, Scope, bare, forward_text, signature_of
from asyncguard._keys.ids import uuid_in
from asyncguard._secrets import HIDDEN, is_secret

# Stricter than `int` and `UUID`, which would also read "4_2" and digits of other scripts.
_INT = re.compile(r"[+-]?[0-9]{1,600}")


def parameters_of(func: Callable[..., Any]) -> list[inspect.Parameter]:
    """The function's parameters, each annotation resolved and without its wrappers."""
    parameters, scope = signature_of(func).parameters.values(), _key_scope(func)
    return [each.replace(annotation=bare(each.annotation, scope)) for each in parameters]


def injected_names(func: Callable[..., Any]) -> set[str]:
    """The parameters that FastAPI fills from a `Depends`."""
    scope, found = _key_scope(func), set()
    for each in signature_of(func).parameters.values():
        hint = scope.evaluate(text) if (text := forward_text(each.annotation)) else each.annotation
        markers = (each.default, *(get_args(hint) if get_origin(hint) is Annotated else ()))
        if any(type(marker).__name__ in ("Depends", "Security") for marker in markers):
            found.add(each.name)
    return found


def id_type(annotation: Any) -> type | None:
    return next((cls for cls in CONVERTERS if annotation is cls), None)


def item_annotation(annotation: Any, func: Callable[..., Any]) -> Any:
    """`int` for `list[int]`, `Sequence[int]`, `tuple[int, ...]` or `list[int] | set[int]`."""
    scope = _key_scope(func)
    options = get_args(annotation) if get_origin(annotation) in UNIONS else (annotation,)
    items = [bare(get_args(option)[0], scope) for option in options if get_args(option)]
    return items[0] if items and all(item == items[0] for item in items) else Any


def _key_scope(func: Callable[..., Any]) -> Scope:
    # Not `Scope.of`: a closure holds only the names that the body uses, and a key must not depend on that.
    return Scope.of_module(func).with_stand_ins()


def _as_int(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        return int(text) if _INT.fullmatch(text) else value
    return _whole_number(value)


def _as_uuid(value: Any) -> Any:
    return (uuid_in(value) or value) if isinstance(value, str) else value


def _as_str(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)
    number = _whole_number(value)
    return str(number) if type(number) is int or isinstance(value, UUID) else value


def _whole_number(value: Any) -> Any:
    """An `IntEnum` or a numpy integer as an int. A bool or an array is not an id."""
    if isinstance(value, bool | Sized) or not hasattr(type(value), "__index__"):
        return value
    return value.__index__()


# Each returns what it cannot convert unchanged, so that it keeps a key of its own.
CONVERTERS: dict[type, Callable[[Any], Any]] = {int: _as_int, UUID: _as_uuid, str: _as_str}


def from_text(function: str, parameter: inspect.Parameter, text: str) -> Any:
    """An argument from the field of a message."""
    annotation = parameter.annotation
    if kind := id_type(annotation):
        value = CONVERTERS[kind](text)
        if type(value) is kind:
            return value
    else:
        try:
            return msgspec.convert(text, annotation, strict=False)
        except (msgspec.ValidationError, TypeError, NameError):
            pass
    shown = HIDDEN if is_secret(parameter.name) else repr(text[:80])
    raise ValueError(
        f"The field {parameter.name!r} is {shown}, which does not convert to "
        f"{getattr(annotation, '__name__', annotation)} for {function}()."
    )
