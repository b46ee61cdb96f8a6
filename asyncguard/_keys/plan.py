"""Everything about a function's keys that can be settled when it is decorated."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter, isfunction
from typing import Any

from asyncguard._keys.codegen import VARIADIC, Arguments, FunctionBuilder, Handler
from asyncguard._keys.compiler import CallSource, Compiler, KeyFormat
from asyncguard._keys.escaping import shorten
from asyncguard._keys.hints import from_text, injected_names, parameters_of
from asyncguard._keys.names import display_name, function_name
from asyncguard._keys.result_tags import ResultTags, compile_result_tags
from asyncguard._keys.targets import Targets, key_arguments
from asyncguard._keys.template import Field, Template
from asyncguard._keys.typed import is_unstable
from asyncguard._keys.variants import Sources, VariantCompiler

_ANY_ARGUMENTS = Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)


class KeyPlan:
    """Checks `key`, `ignore`, `tags` and `member` against a function, and compiles them.

    `key`, `key_and_variant`, `tags` and `member` take the function's own arguments. `result_tags` takes
    `(result, args, kwargs)`. Each but `key` is None where it has nothing to give.
    `scope` names the family of entries: templates that differ only in field names share one.
    `batch` is the parameters for one id of a batch, and the name of that id.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        *,
        key: str | None,
        ignore: str | Iterable[str] = (),
        tags: str | Iterable[str] = (),
        member: str | None = None,
        guarded: bool = False,
        batch: tuple[list[Parameter], str] | None = None,
    ) -> None:
        self._name = display_name(func)
        self._parameters, batch_id = batch or (parameters_of(func), None)
        self._has_true_signature = isfunction(func) and vars(func).keys().isdisjoint(
            ["__wrapped__", "__signature__"]
        )
        self.defaults = [parameter.default for parameter in self._parameters]
        self._names = [parameter.name for parameter in self._parameters]
        self.ignored = ignored_names(self._name, ignore, self._names)
        self._in_key = [name for name in self._names if name not in self.ignored]
        self.is_method = self._names[:1] in (["self"], ["cls"])
        self.binds_self = self.is_method and self._names[0] in self._in_key

        self.is_default = key is None
        if key is None:
            self.scope = shorten(function_name(func))
            self._format = self._default_format()
            self._check_injected(injected_names(func))
        else:
            self._format = self._template_format(key)
            self.scope = shorten("%s".join(self._format.literals))
        if hasattr(func, "__wrapped__") and not batch:
            self._format = self._format._replace(maybe_injected=self.ignored)

        # An ignored argument, or an object of which the key reads a part, may belong to a request.
        self.takes_only_values = not self.ignored and all(
            field == Field(field.name) for field in self._format.fields
        )

        self.key: Callable[..., str] = self._compiler().key(self._format)
        tag_templates = self._parse_tags(tags)
        self.tags, self.result_tags = self._compile_tags(tag_templates)
        self._member_name: str | None = None
        self.member = self._compile_member(member, guarded)
        # Another spelling of an argument would lack its attributes.
        in_parts = {field.name for field in self._format.fields if field.path}
        self.targets = Targets(self._parameters, set(self._in_key) - in_parts, self._member_name)
        self.reads_attributes = bool(in_parts)
        self._compile_variant(tag_templates, batch_id)
        self.key_arguments = key_arguments(self._name, self._parameters, self.ignored)

    def from_text(self, fields: Mapping[str, str]) -> Arguments:
        """Turn a message's fields into a call's arguments, apart from a method's `self` or `cls`."""
        args, kwargs = [], {}
        for parameter in self._parameters[self.is_method :]:
            name = parameter.name
            if parameter.kind in VARIADIC:
                continue
            if name in fields and name in self._in_key:
                value = from_text(self._name, parameter, fields[name])
            elif (value := parameter.default) is Parameter.empty:
                raise ValueError(f"The message has no field {name!r}, which {self._name}() needs.")
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[name] = value
        return tuple(args), kwargs

    def field_annotations(self) -> list[Any]:
        """One for each field of the key. `Any` for a part of an argument."""
        of = {parameter.name: parameter.annotation for parameter in self._parameters}
        return [Any if field.path else of[field.name] for field in self._format.fields]

    def keys_over(self, name: str) -> Callable[..., list[str]]:
        """Compile a `key` that takes many values for the parameter `name`, and gives a key for each."""
        return self._compiler().keys(self._format, name)

    def call_source(self, handlers: Mapping[type, Handler | None]) -> CallSource:
        """The start of a function that takes a call. It first gives each argument that may belong to a
        request to the handler of its type.
        """
        compiler = self._compiler() if self.key_and_variant is None else self._variant_compiler()
        in_parts = [field.name for field in self._format.fields if field != Field(field.name)]
        for name in dict.fromkeys([*self.ignored, *in_parts]):
            compiler.show(name, handlers)
        if self._has_true_signature:
            return compiler.call(self._format)
        # Whatever stands before the function must get the arguments just as they were given.
        outer = FunctionBuilder(self._name, _ANY_ARGUMENTS)
        shortcut, found = (
            outer.assign(f"{part}(*args, **kwargs) if kwargs else {part}(*args)")
            for part in map(
                outer.constant, [compiler.shortcut(self._format), self.key_and_variant or self.key]
            )
        )
        if self.key_and_variant is None:
            return CallSource(outer, shortcut, 1, found, None)
        return CallSource(outer, shortcut, 1, f"{found}[0]", f"{found}[1]")

    def _variant_compiler(self) -> VariantCompiler:
        return VariantCompiler(self._name, self._parameters, self._sources, self._format.typed)

    def _compiler(self) -> Compiler:
        return Compiler(self._name, self._parameters)

    def _default_format(self) -> KeyFormat:
        # With the names in the key, a release that reorders parameters cannot read the wrong entry.
        labels = ",".join(f"{name}={{}}" for name in self._in_key)
        literals = f"{self.scope}({labels})".split("{}")
        return KeyFormat(literals, [Field(name) for name in self._in_key], typed=True)

    def _check_injected(self, names: set[str]) -> None:
        """Or the mistake would show only as a 500."""
        for each in self._parameters:
            if each.name in names and each.name in self._in_key and is_unstable(each.annotation):
                raise TypeError(
                    f"The dependency {each.name!r} of {self._name}() is a {each.annotation.__qualname__},"
                    f' which has no stable text for a key. Make it a dataclass, or write ignore="{each.name}"'
                    " if it does not affect the result."
                )

    def _template_format(self, key: str) -> KeyFormat:
        template = Template(key, self._names, option="key")
        used = {field.name for field in template.fields}
        for name in self._names:
            if name in used and name in self.ignored:
                raise template.error(f"uses {name!r}, which is also in ignore=. Remove it from one of them.")
            if name not in used and name not in self.ignored:
                raise template.error(
                    f"leaves out the parameter {name!r} of {self._name}(), so calls that differ in it would "
                    f'share an entry. Add {{{name}}} to the key, or ignore="{name}" if it does not affect '
                    "the result."
                )
        return KeyFormat(
            template.literals, template.fields, typed=False, separators=template.key_separators()
        )

    def _parse_tags(self, tags: str | Iterable[str]) -> list[Template]:
        names = dict.fromkeys([*self._names, "result"])
        return [Template(text, names, option="tags") for text in _strings("tags", tags)]

    def _compile_tags(
        self, templates: Sequence[Template]
    ) -> tuple[Callable[..., tuple[str, ...]] | None, ResultTags | None]:
        after = [each for each in templates if any(field.name not in self._names for field in each.fields)]
        before = [each for each in templates if each not in after]
        # The same for two functions whose parameters only have other names.
        shapes = (
            "{}".join(template.literals)
            + "".join(f" {field}" for field in template.fields if field.name not in self._names)
            for template in after
        )
        self.result_tags_name = " ".join(sorted(shapes))
        return (
            self._compiler().tags(before) if before else None,
            compile_result_tags(self._name, self._parameters, after) if after else None,
        )

    def _compile_variant(self, tags: Sequence[Template], batch_id: str | None) -> None:
        tag_fields = [field for template in tags for field in template.fields]
        self._sources = Sources.of(self._parameters, self._format, tag_fields, batch_id)
        self.key_and_variant = self._variant_compiler().key(self._format) if any(self._sources) else None
        self.variant_depends_on_id = any(field.name == batch_id for field in self._sources.tags)

    def _compile_member(self, member: str | None, guarded: bool) -> Callable[..., Any] | None:
        if not guarded:
            if member is not None:
                raise ValueError(
                    "member= names the id to look up in a filter. Add bloom=, or remove member=."
                )
            return None
        template = Template(self._only_field() if member is None else member, self._names, option="member")
        if not template.fields:
            raise template.error('has no field. Put the parameter in braces, as in member="{user_id}".')
        for field in template.fields:
            if field.name in self.ignored:
                raise template.error(
                    f"uses {field.name!r}, which is ignored, so invalidate() could not add the id to the "
                    "filter. Use a parameter that is in the key."
                )
        if template.is_one_field:
            self._member_name = str(template.fields[0])
        return self._compiler().member(template)

    def _only_field(self) -> str:
        fields = list(dict.fromkeys(f"{{{field}}}" for field in self._format.fields))
        if not fields:
            raise ValueError(f"bloom= needs an id, but the key of {self._name}() has none. Remove bloom=.")
        if len(fields) > 1:
            raise ValueError(
                f"bloom= cannot tell which of {', '.join(fields)} is the id of {self._name}(). "
                f'Name it, as in member="{fields[-1]}".'
            )
        return fields[0]


def ignored_names(function: str, ignore: str | Iterable[str], names: Sequence[str]) -> tuple[str, ...]:
    ignored = _strings("ignore", ignore)
    for name in ignored:
        if name not in names:
            raise ValueError(
                f"ignore= names {name!r}, which is not a parameter of {function}({', '.join(names)}). "
                "Correct it or remove it."
            )
    return ignored


def _strings(option: str, given: str | Iterable[str]) -> tuple[str, ...]:
    items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{option}= takes a string or a list of strings, not {given!r}.")
    return tuple(dict.fromkeys(items))
