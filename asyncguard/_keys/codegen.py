"""Functions written at run time with another function's signature, as dataclasses writes `__init__`.

Python then binds arguments, applies defaults and words the TypeError for a bad call, at a
twentieth of the cost of `Signature.bind`. Only identifiers and the `repr` of text enter the source.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Handler = Callable[[Any], tuple[Any, ...]]


class _Source(str):
    """A default that a signature prints as the name it is held under."""

    __repr__ = str.__str__


class FunctionBuilder:
    def __init__(self, name: str, parameters: Sequence[Parameter]) -> None:
        self.name = name
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.lines: list[str] = []
        self.shown: str | None = None  # a variable
        self._constants: dict[str, Any] = {"__import__": __import__}  # C code imports through its caller's

    def constant(self, value: object) -> str:
        """A name for `value` in the source. Builtins need one too: a parameter may be called `type`."""
        name = f"_asyncguard_constant{len(self._constants)}"
        self._constants[name] = value
        return name

    def assign(self, expression: str) -> str:
        name = f"_asyncguard_local{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def show(self, name: str, handlers: Mapping[type, Handler | None]) -> None:
        """Give the argument to the handler of its type, if that has one. `shown` joins what they return."""
        if self.shown is None:
            self.shown = self.assign("()")
        kind, indent = self.parameters[name].kind, ""
        if kind in VARIADIC:
            values = name if kind is Parameter.VAR_POSITIONAL else f"{name}.values()"
            name, indent = "_asyncguard_each", "    "
            self.lines.append(f"for {name} in {values}:")
        handler = f"{self.constant(handlers)}[{self.constant(type)}({name})]"
        self.lines.append(f"{indent}if _asyncguard_handler := {handler}:")
        self.lines.append(f"{indent}    {self.shown} += _asyncguard_handler({name})")

    def arguments(self) -> str:
        """The source of the `args, kwargs` that would repeat the call."""
        return pack(self.parameters.values())

    def returning(self, expression: str, *, is_async: bool = False) -> Callable[..., Any]:
        signature = Signature([self._printable(parameter) for parameter in self.parameters.values()])
        header = f"{'async ' * is_async}def generated{signature}:"
        source = "\n    ".join([header, *self.lines, f"return {expression}"])
        # Whoever walks a stack sees it as ours. The constants are builtins, which cloudpickle leaves behind.
        scope: dict[str, Any] = {"__name__": __name__, "__builtins__": self._constants}
        exec(compile(source, f"<asyncguard: arguments of {self.name}>", "exec"), scope)
        function: Callable[..., Any] = scope.pop("generated")
        function.__qualname__ = self.name
        return function

    def _printable(self, parameter: Parameter) -> Parameter:
        if parameter.default is not Parameter.empty:
            parameter = parameter.replace(default=_Source(self.constant(parameter.default)))
        return parameter.replace(annotation=Parameter.empty)


def pack(parameters: Iterable[Parameter], left_out: Collection[str] = ()) -> str:
    """The source of a tuple and a dict that hold these variables. `left_out` may name a `*args`."""
    args = kwargs = ""
    for parameter in parameters:
        name = parameter.name
        if parameter.kind is Parameter.VAR_POSITIONAL:
            args += "" if name in left_out else f"*{name}, "
        elif parameter.kind is Parameter.VAR_KEYWORD:
            kwargs += f"**{name}, "
        elif parameter.kind is Parameter.KEYWORD_ONLY:
            kwargs += f"{name!r}: {name}, "
        else:
            args += f"{name}, "
    return f"({args}), {{{kwargs}}}"


def interleave(literals: Sequence[str], names: Sequence[str]) -> str:
    """The source of one f-string with these variables between these literals."""
    pieces = [f"f'{{{name}}}' {literal!r}" for name, literal in zip(names, literals[1:], strict=True)]
    return " ".join([repr(literals[0]), *pieces])
