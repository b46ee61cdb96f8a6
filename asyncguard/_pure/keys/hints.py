"""What annotations say about parameters. One that cannot be resolved says nothing."""

import builtins
import collections.abc
import datetime
import decimal
import inspect
import sys
import typing
import uuid
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Union, get_args, get_origin

from .ids import CONVERTERS
from .names import module_globals

# Linters move these imports under TYPE_CHECKING, and that must not change a key.
_USUAL_NAMES = {
    **{name: getattr(typing, name) for name in ("Annotated", "Optional", "Union", "List", "Literal")},
    **{name: getattr(collections.abc, name) for name in ("Collection", "Iterable", "Sequence", "Set")},
    "typing": typing,
    "uuid": uuid,
    "UUID": uuid.UUID,
    "date": datetime.date,
    "Decimal": decimal.Decimal,
}
_MAX_ALIASES = 16


class _Unknown:
    """Stands for a name that only a type checker can see, even in `Annotated[int, Name(...)]`."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...


class _Names(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return getattr(builtins, name, _USUAL_NAMES.get(name, _Unknown))


def parameters_of(func: Callable[..., Any]) -> list[inspect.Parameter]:
    """The function's parameters, each annotation resolved and without its wrappers."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        signature = inspect.signature(func, annotation_format=Format.FORWARDREF)
    else:
        signature = inspect.signature(func)
    names = _Names(module_globals(func))
    return [p.replace(annotation=_bare(p.annotation, names)) for p in signature.parameters.values()]


def id_type(annotation: Any) -> type | None:
    return next((cls for cls in CONVERTERS if annotation is cls), None)


def item_annotation(annotation: Any, func: Callable[..., Any]) -> Any:
    """`int` for `list[int]`, `Sequence[int]`, `tuple[int, ...]` or `list[int] | set[int]`."""
    names = _Names(module_globals(func))
    options = get_args(annotation) if _is_union(annotation) else (annotation,)
    items = [_bare(get_args(option)[0], names) for option in options if get_args(option)]
    return items[0] if items and all(item == items[0] for item in items) else Any


def _is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (Union, UnionType)


def _bare(annotation: Any, names: Mapping[str, Any]) -> Any:
    """Look through strings, `Optional`, `Annotated`, `NewType` and `type` aliases."""
    try:
        for _ in range(_MAX_ALIASES):
            inner = _unwrap(annotation, names)
            if inner is annotation:
                return Any if annotation is _Unknown or annotation is inspect.Parameter.empty else annotation
            annotation = inner
    except Exception:  # evaluating an annotation can raise anything
        pass
    return Any


def _unwrap(annotation: Any, names: Mapping[str, Any]) -> Any:
    if isinstance(annotation, str):
        return eval(annotation, {}, names)
    if isinstance(annotation, ForwardRef):
        return annotation.__forward_arg__
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[0]
    if _is_union(annotation):
        options = [option for option in get_args(annotation) if option is not NoneType]
        return options[0] if len(options) == 1 else annotation
    if type(annotation).__name__ == "TypeAliasType":
        return annotation.__value__
    return getattr(annotation, "__supertype__", annotation)
