"""A function's arguments, rebuilt from those of `invalidate` or from the text of a message."""

from collections.abc import Collection, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

import msgspec

from asyncguard._keys.codegen import VARIADIC, FunctionBuilder, pack
from asyncguard._keys.hints import CONVERTERS, id_type
from asyncguard._secrets import HIDDEN, is_secret

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class KeyArguments:
    """Takes the parameters that are in the key, all of them, and puts None for the ignored ones."""

    def __init__(self, function: str, parameters: Sequence[Parameter], ignored: Collection[str]) -> None:
        self._function = function
        self._in_key = [
            Parameter(parameter.name, parameter.kind)
            for parameter in parameters
            if parameter.name not in ignored
        ]
        tolerated = [
            Parameter(p.name, p.kind)
            if p.kind is p.VAR_KEYWORD
            else Parameter(p.name, p.KEYWORD_ONLY, default=None)
            for p in parameters
            if p.name in ignored and p.kind is not p.VAR_POSITIONAL
        ]
        accepted = sorted([*self._in_key, *tolerated], key=lambda parameter: parameter.kind)
        self._complete = FunctionBuilder(function, accepted).returning(pack(parameters, ignored))

    def complete(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        try:
            arguments: Arguments = self._complete(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"{error}. To name an entry, pass exactly the arguments in its key, even those with "
                f"a default: {Signature(self._in_key)}. To drop many entries at once, such as every page "
                "of a list, give them tags= and call cache.invalidate_tags(...)."
            ) from None
        return arguments


def arguments_from_text(
    function: str, parameters: Sequence[Parameter], fields: Mapping[str, str]
) -> Arguments:
    args, kwargs = [], {}
    for parameter in parameters:
        if parameter.kind in VARIADIC:
            continue
        if parameter.name in fields:
            value = _from_text(function, parameter, fields[parameter.name])
        elif parameter.default is not Parameter.empty:
            value = parameter.default
        else:
            raise ValueError(f"The message has no field {parameter.name!r}, which {function}() needs.")
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            args.append(value)
        else:
            kwargs[parameter.name] = value
    return tuple(args), kwargs


def _from_text(function: str, parameter: Parameter, text: str) -> Any:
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
