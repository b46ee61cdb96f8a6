"""Compiles the functions that turn a call's arguments into its key, tags and member.

Each field is an inline test for the types that need no escaping, and otherwise a call to the
general rule. The two must give the same text.

A call's *shortcut* is the bare values that its key and variant are made of, which cost less than their text.
"""

from collections.abc import Callable, Hashable, Sequence
from datetime import date
from enum import Enum, EnumType
from functools import partial
from inspect import Parameter
from types import EllipsisType, NoneType
from typing import Any, NamedTuple
from uuid import UUID

from asyncguard._codec.libraries import library_names
from asyncguard._keys.codegen import VARIADIC, FunctionBuilder, interleave
from asyncguard._keys.escaping import MAX_KEY_LENGTH, shorten
from asyncguard._keys.hints import CONVERTERS, id_type
from asyncguard._keys.template import Field, Template, field_text, tag_text
from asyncguard._keys.typed import UnstableValueError, typed_text, uuid_text

_SHORTCUT_TYPES = frozenset({NoneType, bool, int, str, date})
_MOST_SHORTCUT_ITEMS = 1000

# Any other class may have a subclass that is a record, so only a call can tell.
_NEVER_STABLE = frozenset(
    {
        "aiohttp.BaseRequest",
        "aiohttp.ClientSession",
        "asyncpg.Connection",
        "asyncpg.Pool",
        "httpx.BaseClient",
        "sqlalchemy.AsyncConnection",
        "sqlalchemy.AsyncSession",
        "sqlalchemy.Connection",
        "sqlalchemy.Session",
        "sqlite3.Connection",
        "starlette.BackgroundTasks",
        "starlette.HTTPConnection",
        "starlette.Response",
    }
)


class KeyFormat(NamedTuple):
    literals: Sequence[str]
    fields: Sequence[Field]
    typed: bool
    separators: str = ""
    # Ignored parameters of a function under another decorator, which may be supplying them itself.
    maybe_injected: Sequence[str] = ()


class CallSource(NamedTuple):
    """An unfinished function, and the source of what its lines work out about a call."""

    builder: FunctionBuilder
    shortcut: str  # a variable: what stands for the key and the variant, or None
    key_begins: int  # the first line that the shortcut does not need
    key: str
    variant: str | None


class Compiler(FunctionBuilder):
    """Makes one function: call one of the public methods, once."""

    def __init__(self, name: str, parameters: Sequence[Parameter]) -> None:
        super().__init__(name, parameters)
        self._variables: dict[Field, str] = {}

    def key(self, form: KeyFormat) -> Callable[..., Any]:
        """It gives a key or, if the calls have variants, a key and a variant."""
        self._check_injected(form)
        key, variant = self._key(form), self._variant()
        return self.returning(key if variant is None else f"{key}, {variant}")

    def call(self, form: KeyFormat) -> CallSource:
        """As `key`, after the call's shortcut."""
        return CallSource(self, self._shortcut(form), len(self.lines), self._key(form), self._variant())

    def shortcut(self, form: KeyFormat) -> Callable[..., Hashable]:
        return self.returning(self._shortcut(form))

    def keys(self, form: KeyFormat, each: str) -> Callable[..., list[str]]:
        """As `key`, where the parameter `each` is given many values."""
        texts = {field: self._key_field(form, field) for field in form.fields if field.name != each}
        keys = self.assign("[]")
        self.lines.append(f"for {each} in {each}:")
        loop = len(self.lines)
        texts |= {field: self._key_field(form, field) for field in form.fields if field.name == each}
        key = self._joined(form, [texts[field] for field in form.fields])
        self.lines.append(f"{keys}.append({key})")
        self.lines[loop:] = ["    " + line for line in self.lines[loop:]]
        return self.returning(keys)

    def tags(self, templates: Sequence[Template]) -> Callable[..., tuple[str, ...]]:
        tags = self.assign("".join(f"{self._unescaped(template)}, " for template in templates))
        # An f-string shows a member of `class Status(str, Enum)` by name, while a column or a
        # message holds its value. The entry carries both tags.
        for template in templates:
            if values := [self._read(field) for field in template.fields]:
                has_enum = " or ".join(map(self._is_enum, values))
                by_name = interleave(template.literals, values)
                self.lines.append(f"if ({has_enum}) and {by_name} not in {tags}:")
                self.lines.append(f"    {tags} += ({by_name},)")
        return self.returning(tags)

    def member(self, template: Template) -> Callable[..., Any]:
        if template.is_one_field:
            return self.returning(self._id(template.fields[0]))
        return self.returning(self._unescaped(template))

    def _check_injected(self, form: KeyFormat) -> None:
        for name in form.maybe_injected:
            if _is_never_stable(self.parameters[name]):
                self.lines.append(f"{self.constant(partial(_refuse_shifted, self.name, name))}({name})")

    def _key(self, form: KeyFormat) -> str:
        return self.assign(self._joined(form, [self._key_field(form, field) for field in form.fields]))

    def _variant(self) -> str | None:
        return None

    def _variant_inputs(self) -> tuple[Sequence[Field], Sequence[str]]:
        """What settles the variant, beside the key's fields: other fields, and variables that hold text."""
        return (), ()

    def _shortcut(self, form: KeyFormat) -> str:
        self._check_injected(form)
        fields, texts = self._variant_inputs()
        places = {self._read(field): self._is_bare(field) for field in [*form.fields, *fields]}
        general, parts, tests = self.constant(_shortcut_of), [], []
        for value, is_bare in places.items():
            parts.append(part := self.assign(value))
            tests.append(f"({is_bare} or ({part} := {general}({value})) is not ...)")
        parts += texts
        whole = parts[0] if len(parts) == 1 else f"({', '.join(parts)})"
        if self.shown:
            whole = f"(({whole}, {self.shown}) if {self.shown} else {whole})"
        return self.assign(f"{whole} if {' and '.join(tests) or True} else None")

    def _is_bare(self, field: Field) -> str:
        """A test for its likeliest types, which stand for themselves, as no two of their values are equal."""
        value, parameter = self._read(field), self.parameters[field.name]
        kinds = () if field.path else (parameter.annotation, type(parameter.default))
        is_flag, is_text = (any(kind is cls for kind in kinds) for cls in (bool, str))
        types = (bool,) if is_flag else (str, int) if is_text else (int, str)
        return " or ".join([*(self._is(value, cls) for cls in types), f"{value} is None"])

    def _joined(self, form: KeyFormat, texts: Sequence[str]) -> str:
        key = self.assign(interleave(form.literals, texts))
        return (
            f"{key} if {self.constant(len)}({key}) <= {MAX_KEY_LENGTH} else {self.constant(shorten)}({key})"
        )

    def _key_field(self, form: KeyFormat, field: Field) -> str:
        if not field.path and _is_never_stable(parameter := self.parameters[field.name]):
            raise _unstable_argument(self.name, field, parameter.annotation)
        value, kind = self._read(field), self._id_type(field)
        has_hyphens = "-" in form.separators
        source = ""
        if kind in (int, None):
            source += f"{value} if {self._is(value, int)}{f' and {value} >= 0' if has_hyphens else ''} else "
        if kind in (str, None):
            text = f'''f"'{{{value}}}'"''' if form.typed else value
            source += f"{text} if {self._is(value, str)} and {value}.isalnum() else "
        if kind in (UUID, None) and not has_hyphens:
            text = f"{self.constant(uuid_text)}({value}.int)"
            text = f"f'UUID({{{text}}})'" if form.typed else text
            source += f"{text} if {self._is(value, UUID)} else "
        return self.assign(f"{source}{self.constant(self._general_rule(form, field))}({value})")

    def _general_rule(self, form: KeyFormat, field: Field) -> Callable[[Any], str]:
        function, kind = self.name, self._id_type(field)
        default = self.parameters[field.name].default
        sentinel = default if type(default) is object and not field.path else Parameter.empty
        render: Callable[[Any], str] = typed_text if form.typed else field_text
        if form.separators:
            render = partial(field_text, separators=form.separators)

        def text(value: Any) -> str:
            try:
                return render(value if kind is None or type(value) is kind else CONVERTERS[kind](value))
            except UnstableValueError as error:
                if value is sentinel:
                    return "%default"
                raise _unstable_argument(function, field, error.value_type) from None
            except ValueError as error:
                raise ValueError(f"{function}() cannot put {str(field)!r} in a key. {error}") from None

        return text

    def _unescaped(self, template: Template) -> str:
        texts = []
        for field in template.fields:
            value = self._id(field)
            is_plain = f"{self._is(value, int)} or {self._is(value, str)}"
            general = f"{self.constant(tag_text)}({value})"
            uuid = f"{self.constant(uuid_text)}({value}.int) if {self._is(value, UUID)}"
            texts.append(self.assign(f"{value} if {is_plain} else {uuid} else {general}"))
        return interleave(template.literals, texts)

    def _id(self, field: Field) -> str:
        value, kind = self._read(field), self._id_type(field)
        if kind is None:
            return value
        return self.assign(
            f"{value} if {self._is(value, kind)} else {self.constant(CONVERTERS[kind])}({value})"
        )

    def _read(self, field: Field) -> str:
        if field.path and field not in self._variables:
            self._variables[field] = self.assign(self._follow(field))
        return self._variables.get(field, field.name)

    def _follow(self, field: Field) -> str:
        """One attribute of an object is read inline, and anything else by the general rule."""
        name, general = field.name, f"{self.constant(field.read)}({field.name})"
        if len(field.path) > 1:
            return general
        missing = self.constant(object())
        is_object = f"{name} is not None and not {self.constant(isinstance)}({name}, {self.constant(dict)})"
        found = self.assign(
            f"{self.constant(getattr)}({name}, {field.path[0]!r}, {missing}) if {is_object} else {missing}"
        )
        return f"{general} if {found} is {missing} else {found}"

    def _id_type(self, field: Field) -> type | None:
        parameter = self.parameters[field.name]
        return None if field.path or parameter.kind in VARIADIC else id_type(parameter.annotation)

    def _is_enum(self, value: str) -> str:
        # The first test is the cheap one: few classes but enums have a metaclass.
        has_metaclass = f"not {self._is(f'{self.constant(type)}({value})', type)}"
        return f"{has_metaclass} and {self.constant(isinstance)}({value}, {self.constant(Enum)})"

    def _is(self, value: str, cls: type) -> str:
        return f"{self.constant(type)}({value}) is {self.constant(cls)}"


def _shortcut_of(value: Any) -> tuple[Any, ...] | EllipsisType:
    """For one value. Gives `...` if it has none.

    Calls with equal shortcuts must have the same key and variant. But 1, True and 1.0 are equal, and so are
    0.0 and -0.0, or one moment in two zones. So only these types have a shortcut, and each shows its type.
    """
    cls: Any = type(value)
    if cls is UUID:  # whose own hash is a Python call
        return cls, value.int
    if cls in _SHORTCUT_TYPES or (cls is float and value):
        return cls, value
    if (cls is dict or cls is list or cls is tuple) and len(value) <= _MOST_SHORTCUT_ITEMS:
        items = (*value, *value.values()) if cls is dict else tuple(value)
        types = tuple(map(type, items))
        return (cls, items, types) if _SHORTCUT_TYPES.issuperset(types) else ...
    if isinstance(cls, EnumType) and cls._member_map_.get(name := value._name_) is value:
        return cls, name
    return ...


def _is_never_stable(parameter: Parameter) -> bool:
    cls = parameter.annotation
    return isinstance(cls, type) and not _NEVER_STABLE.isdisjoint(library_names(cls))


def _refuse_shifted(function: str, name: str, value: object) -> None:
    """Where a decorator supplies the session, `f(2)` would ignore the 2 and use the default's key."""
    if isinstance(value, (int, str, UUID, Enum)):
        raise TypeError(
            f"{function}() got a value of type {type(value).__qualname__} for {name!r}, which is ignored. "
            f"If another decorator supplies {name!r}, put it above the caching one."
        )


def _unstable_argument(function: str, field: Field, value_type: type) -> TypeError:
    if not {"starlette.Response", "starlette.BackgroundTasks"}.isdisjoint(library_names(value_type)):
        return TypeError(
            f"{function}() takes a {value_type.__qualname__} as {str(field)!r}, and a hit would skip what it "
            "does to that. Keep the parameter on the route, and cache a function that the route calls for "
            "its data. To cache a whole response, use CacheMiddleware."
        )
    return TypeError(
        f"{function}() cannot put {str(field)!r} in a key: a value of type {value_type.__qualname__} has no "
        f'stable text. If it does not affect the result, add ignore="{field.name}". If it does, name the '
        f'part that matters, as in key="...:{{{field}.id}}". '
        "A driver's own connection that selects a tenant also needs Cache(partition=...)."
    )
