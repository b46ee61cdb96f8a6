"""Compiles the functions that turn a call's arguments into its key, tags and member.

Each field is an inline test for the types that need no escaping, and otherwise a call to the
general rule. The two must give the same text.
"""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import Parameter
from typing import Any, NamedTuple
from uuid import UUID

from .codegen import VARIADIC, FunctionBuilder, interleave
from .escaping import MAX_KEY_LENGTH, shorten
from .fields import field_text, tag_text
from .hints import id_type
from .ids import CONVERTERS
from .scalars import uuid_text
from .template import Field, Template
from .typed import UnstableValueError, typed_text
from .unstable import unstable_argument


class KeyFormat(NamedTuple):
    literals: Sequence[str]
    fields: Sequence[Field]
    typed: bool
    separators: str = ""


class Compiler(FunctionBuilder):
    """Makes one function: call one of the public methods, once."""

    def key(self, form: KeyFormat) -> Callable[..., str]:
        return self.returning(self._joined(form, [self._key_field(form, field) for field in form.fields]))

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
        return self.returning("".join(f"{self._unescaped(template)}, " for template in templates))

    def member(self, template: Template) -> Callable[..., Any]:
        if template.is_one_field:
            return self.returning(self._id(template.fields[0]))
        return self.returning(self._unescaped(template))

    def _joined(self, form: KeyFormat, texts: Sequence[str]) -> str:
        key = self.assign(interleave(form.literals, texts))
        return (
            f"{key} if {self.constant(len)}({key}) <= {MAX_KEY_LENGTH} else {self.constant(shorten)}({key})"
        )

    def _key_field(self, form: KeyFormat, field: Field) -> str:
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
                raise unstable_argument(function, field, error.culprit) from None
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
        return self.assign(f"{self.constant(field.read)}({field.name})") if field.path else field.name

    def _id_type(self, field: Field) -> type | None:
        parameter = self.parameters[field.name]
        return None if field.path or parameter.kind in VARIADIC else id_type(parameter.annotation)

    def _is(self, value: str, cls: type) -> str:
        return f"{self.constant(type)}({value}) is {self.constant(cls)}"
