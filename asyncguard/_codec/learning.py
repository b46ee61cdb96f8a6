"""Filling the table from return annotations, so that a process can read what it has never stored."""

import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_origin, is_typeddict

from asyncguard._annotations import (
    UNIONS,
    Scope,
    Unresolved,
    aliased,
    forward_text,
    own_annotations,
    return_annotation,
    subexpressions,
    type_arguments,
)
from asyncguard._codec import libraries
from asyncguard._codec.contract import Shape, Undecodable, name_of
from asyncguard._codec.records import is_replaced_by_slots, stored_fields
from asyncguard._codec.table import TABLE, Tag

# What may turn up later: names that did not resolve, and new subclasses of the records that did.
_unresolved: dict[tuple[str, int], Scope] = {}
_learned: set[weakref.ref[type]] = set()  # Not a WeakSet, which cannot be copied while another thread adds.


def learn_return_type(func: Callable[..., Any]) -> None:
    """Enter every record and enum that `func` may return. Raises `TypeError` for an ORM-mapped class."""
    walk = _Walk()
    hint, scope = return_annotation(func)
    walk.visit(hint, scope)
    if Self in walk.seen:  # the method's class, which does not exist yet while its body runs
        walk.visit(getattr(func, "__qualname__", "").rpartition(".")[0] or "None", scope)
    if walk.orm_classes:
        row = walk.orm_classes[0]
        raise TypeError(
            f"{getattr(func, '__qualname__', 'the loader')} returns {name_of(row)}, which is mapped by an "
            "ORM. A row rebuilt from a cache belongs to no session and cannot be saved. Return a dataclass, "
            "a dict or a pydantic model with no table, as in "
            f"`return {row.__name__}Public.model_validate(row, from_attributes=True)`."
        )
    walk.visit_subclasses()


def allows_none(func: Callable[..., Any]) -> bool:
    """`False` only if the return annotation is known to exclude `None`."""
    try:
        return _admits_none(*return_annotation(func))
    except RecursionError:  # an alias that is one of its own alternatives
        return True


def find_shape(tag: Tag) -> Shape:
    """Look for a tag that is not in the table among what has been defined or imported since."""
    if isinstance(tag, int):
        if cls := libraries.value_type(tag):
            TABLE.add(cls)
    else:
        walk = _Walk({record for ref in _learned.copy() if (record := ref()) is not None})
        for name, scope in _unresolved.copy().items():
            if not isinstance(hint := scope.evaluate(name[0]), Unresolved):
                walk.visit(hint, scope)
                _unresolved.pop(name, None)
        walk.visit_subclasses()
    if tag not in TABLE.by_tag:
        raise Undecodable("the payload holds a class that is unknown here, or whose fields have changed")
    return TABLE.by_tag[tag]


def _admits_none(hint: Any, scope: Scope) -> bool:
    if (text := forward_text(hint)) is not None:
        hint = scope.evaluate(text)
        return not _is_container(text, scope) if isinstance(hint, Unresolved) else _admits_none(hint, scope)
    origin = get_origin(hint)
    if origin is Literal:
        return None in type_arguments(hint)
    if origin in UNIONS or origin is Annotated:
        return any(_admits_none(argument, scope) for argument in type_arguments(hint))
    cls = origin or hint
    if (target := aliased(cls)) is not None:
        return _admits_none(target, Scope.of(cls))
    if cls is Awaitable or cls is Coroutine:
        return _admits_none((Any, *type_arguments(hint))[-1], scope)
    return _may_be_none(cls)


def _is_container(text: str, scope: Scope) -> bool:
    """`list[Missing]` is a list, whatever `Missing` is."""
    head, *rest = list(subexpressions(text)) or [""]
    container = scope.evaluate(head) if text.startswith(f"{head}[") and rest else None
    return container in (list, dict, set, frozenset, tuple)


def _may_be_none(cls: Any) -> bool:
    if not isinstance(cls, type) or cls is Any or getattr(cls, "_is_protocol", False):
        return True  # `issubclass` cannot tell
    return not _is_typed_dict(cls) and issubclass(NoneType, cls)


def _is_typed_dict(cls: type) -> bool:
    # typing does not recognise the TypedDict of typing_extensions.
    return is_typeddict(cls) or (issubclass(cls, dict) and hasattr(cls, "__total__"))


class _Walk:
    """One pass over an annotation and all that it leads to."""

    def __init__(self, records: set[type] | None = None) -> None:
        self.records = list(records or ())
        self.seen: set[Any] = set(self.records)
        self.orm_classes: list[type] = []

    def visit(self, hint: Any, scope: Scope) -> None:
        if (text := forward_text(hint)) is not None:
            self._visit_text(text, scope)
        elif (origin := get_origin(hint)) is Literal:
            self.visit([type(value) for value in type_arguments(hint)], scope)
        elif origin is not None:
            if origin is not ClassVar:
                self.visit([origin, *type_arguments(hint)], scope)
        elif isinstance(hint, list | tuple):
            for item in hint:
                self.visit(item, scope)
        elif isinstance(hint, type):
            if self._is_new(hint):
                self._visit_class(hint)
        elif hint is Self:
            self.seen.add(hint)
        elif isinstance(hint, TypeVar):
            if self._is_new(hint):
                with suppress(NameError):  # a bound is evaluated lazily
                    self.visit([hint.__bound__, *hint.__constraints__], scope)
        elif (target := aliased(hint)) is not None and self._is_new(hint):
            self.visit(target, Scope.of(hint))

    def visit_subclasses(self) -> None:
        for record in self.records:  # grows as subclasses are found
            subclasses: list[type] = type.__subclasses__(record)
            for subclass in subclasses:
                if self._is_new(subclass) and not is_replaced_by_slots(subclass, subclasses):
                    self._visit_class(subclass)

    def _is_new(self, item: Any) -> bool:
        is_new = item not in self.seen
        self.seen.add(item)
        return is_new

    def _visit_text(self, text: str, scope: Scope) -> None:
        if not self._is_new((text, id(scope.module), *scope.local.values())):
            return
        hint = scope.evaluate(text)
        if not isinstance(hint, Unresolved):
            self.visit(hint, scope)
        elif operands := list(subexpressions(text)):
            self.visit(operands, scope)
        else:
            _unresolved[text, id(scope.module)] = Scope(scope.module, {})

    def _visit_class(self, cls: type) -> None:
        if libraries.is_orm_mapped(cls):
            self.orm_classes.append(cls)
            return
        fields = list(own_annotations(cls)) if _is_typed_dict(cls) else stored_fields(cls)
        if fields is None:
            return
        if not _is_typed_dict(cls):
            self.records.append(cls)
            _learned.add(weakref.ref(cls, _learned.discard))
            # A class that cannot be stored is reported when a loader returns one, not at decoration.
            with suppress(Exception):
                TABLE.add(cls)
        self._visit_fields(cls, {*fields, *getattr(cls, "__private_attributes__", ()), "__pydantic_extra__"})

    def _visit_fields(self, cls: type, names: set[str]) -> None:
        for base in cls.__mro__:
            hints = [hint for name, hint in own_annotations(base).items() if name in names]
            # The User of `class Users(Page[User])` is in no field's annotation.
            hints += [type_arguments(alias) for alias in vars(base).get("__orig_bases__", ())]
            hints += libraries.generic_arguments(base)
            if hints:
                self.visit(hints, Scope.of(base))
