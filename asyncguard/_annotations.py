"""Reading annotations without failing on names that do not exist yet, or ever.

Keys, the codec and the signatures of cached functions all read them here. What a parameter's annotation
resolves to decides its key, so a change to `Scope.with_stand_ins` or `bare` can change stored keys.
"""

import ast
import builtins
import collections.abc
import datetime
import decimal
import inspect
import sys
import typing
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, NamedTuple, Union, get_args, get_origin

UNIONS = (Union, UnionType)
_MAX_WRAPPERS = 16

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

# From 3.14, annotations are evaluated when they are read, and by default a missing name raises.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def signature_of(func: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(func, annotation_format=Format.FORWARDREF)

    def own_annotations(owner: Any) -> Mapping[str, Any]:
        return get_annotations(owner, format=Format.FORWARDREF)

else:

    def signature_of(func: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(func)

    def own_annotations(owner: Any) -> Mapping[str, Any]:
        found = vars(owner).get("__annotations__") if isinstance(owner, type) else owner.__annotations__
        return found if isinstance(found, dict) else {}


class Unresolved(NamedTuple):
    """The result of a string annotation that cannot be evaluated."""

    text: str


class Scope(NamedTuple):
    """Where the names in a string annotation are looked up."""

    module: dict[str, Any]
    local: Mapping[str, Any]

    @classmethod
    def of_module(cls, owner: Any) -> "Scope":
        """The globals of the module that defines a function, a class or a type alias."""
        defined = owner if isinstance(owner, type) else inspect.unwrap(owner)
        module = sys.modules.get(getattr(owner, "__module__", ""))
        return cls(getattr(defined, "__globals__", None) or getattr(module, "__dict__", {}), {})

    @classmethod
    def of(cls, owner: Any) -> "Scope":
        """Its module's globals, its type parameters, and the classes in its body or closure."""
        nearby = dict(vars(owner)) | {owner.__name__: owner} if isinstance(owner, type) else _closure(owner)
        # Only classes: in `date: date = None` the default must not hide the type.
        local = {name: value for name, value in nearby.items() if isinstance(value, type)}
        local |= {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}
        return cls(cls.of_module(owner).module, local)

    def with_stand_ins(self) -> "Scope":
        """A scope in which no name is missing, so that `Annotated[int, Missing()]` still says `int`."""
        return Scope({}, _StandIns({**self.module, **self.local}))

    def evaluate(self, text: str) -> Any:
        try:
            return eval(text, self.module, self.local)
        except Exception:  # an annotation is any expression, and can raise anything
            return Unresolved(text)


class _Unknown:
    """Stands for a name that only a type checker can see."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...


class _StandIns(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return getattr(builtins, name, _USUAL_NAMES.get(name, _Unknown))


def _closure(func: Any) -> dict[str, Any]:
    try:
        return dict(inspect.getclosurevars(func).nonlocals)
    except (TypeError, ValueError):  # not a function, or a variable that is not assigned yet
        return {}


def return_annotation(func: Any) -> tuple[Any, Scope]:
    """What calling a function, a partial, a class or an object returns, and the scope to read that in."""
    func = inspect.unwrap(func)
    if isinstance(func, partial):
        return return_annotation(func.func)
    if isinstance(func, type):
        return func, Scope.of(func)
    if not inspect.isroutine(func):
        func = inspect.unwrap(type(func).__call__)
    hints = own_annotations(func) if hasattr(func, "__annotate__") or hasattr(func, "__code__") else {}
    return hints.get("return", Any), Scope.of(func)


def bare(hint: Any, scope: Scope) -> Any:
    """Look through strings, `Optional`, `Annotated`, `NewType` and `type` aliases. `Any` if unknown."""
    with suppress(Exception):  # an annotation is any object, and even its truth value can raise
        for _ in range(_MAX_WRAPPERS):
            if hint is _Unknown or hint is inspect.Parameter.empty or isinstance(hint, Unresolved):
                break
            inner = _unwrap_once(hint, scope)
            if inner is hint:
                return hint
            hint = inner
    return Any


def _unwrap_once(hint: Any, scope: Scope) -> Any:
    if (text := forward_text(hint)) is not None:
        return scope.evaluate(text)
    if get_origin(hint) is Annotated:
        return get_args(hint)[0]
    if get_origin(hint) in UNIONS:
        options = [option for option in get_args(hint) if option is not NoneType]
        return options[0] if len(options) == 1 else hint
    return aliased(hint) or hint


def forward_text(hint: Any) -> str | None:
    """The text of an annotation that is yet to be evaluated; `None` for any other."""
    if isinstance(hint, ForwardRef):
        return hint.__forward_arg__
    return hint if isinstance(hint, str) else None


def aliased(hint: Any) -> Any:
    """What a `NewType` or a `type` statement stands for; `None` for anything else."""
    if type(hint).__name__ != "TypeAliasType":  # typing and typing_extensions each have one
        return getattr(hint, "__supertype__", None) if type(hint).__name__ == "NewType" else None
    try:
        return NoneType if hint.__value__ is None else hint.__value__
    except Exception:  # it is evaluated lazily, and names something that is missing
        return Any


def type_arguments(hint: Any) -> tuple[Any, ...]:
    return get_args(hint)[:1] if get_origin(hint) is Annotated else get_args(hint)


def subexpressions(text: str) -> Iterator[str]:
    """The operands of `A | B` or `A[B, C]`, some of which may resolve where the whole does not."""
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        return
    if isinstance(node, ast.BinOp | ast.Subscript | ast.Tuple | ast.List):
        yield from (ast.unparse(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))


def resolve_annotations(wrapper: Any, func: Callable[..., Any]) -> None:
    """Older FastAPI looks up quoted annotations in the wrapper's module, where it would find none."""
    scope = Scope.of_module(func)

    def resolved(annotation: Any) -> Any:
        found = scope.evaluate(annotation) if isinstance(annotation, str) else annotation
        # A name that only type checkers see, or that is defined later, stays quoted.
        return annotation if isinstance(found, Unresolved) else found

    given = signature_of(func)
    annotations = [given.return_annotation, *(each.annotation for each in given.parameters.values())]
    if any(isinstance(annotation, str) for annotation in annotations):
        wrapper.__signature__ = given.replace(
            parameters=[
                each.replace(annotation=resolved(each.annotation)) for each in given.parameters.values()
            ],
            return_annotation=resolved(given.return_annotation),
        )
