"""The default `version` of a function: a digest of its code, and of the defaults that its key omits.

It is the same in every process that runs this code on the same release of Python, wherever the function
stands in its file, and whatever its docstring and comments say.
"""

import dis
import inspect
from bisect import bisect_left
from collections.abc import Callable, Collection
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from hashlib import blake2b
from types import CodeType, EllipsisType, NoneType
from typing import Any

from asyncguard._annotations import signature_of
from asyncguard._core.variants import CODE_VERSION

_LAYOUT = frozenset({"NOP", "EXTENDED_ARG"})  # which come and go with line breaks and docstrings
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_STABLE = frozenset({NoneType, EllipsisType, bool, int, float, complex, str, bytes, Decimal, date, timedelta})


def code_version(func: Callable[..., Any], ignored: Collection[str] = ()) -> str:
    parameters = signature_of(func).parameters.values() if ignored else ()
    defaults = [(each.name, _stable(each.default)) for each in parameters if each.name in ignored]
    digest = _digest_of_function(func)
    return CODE_VERSION + (_digest(ascii((digest, defaults))) if defaults else digest)


def _digest_of_function(func: Callable[..., Any]) -> str:
    # Wrappers are passed over, as tracers add theirs in some processes only.
    while isinstance(func := inspect.unwrap(func), partial):
        func = func.func
    code = getattr(func if inspect.isroutine(func) else type(func).__call__, "__code__", None)
    name = getattr(func, "__qualname__", type(func).__qualname__)
    return _digest_of_code(code) if isinstance(code, CodeType) else _digest(name)


@lru_cache(maxsize=1024)  # code may decorate a closure on every call
def _digest_of_code(code: CodeType) -> str:
    bytecode: Any = dis.Bytecode(code)
    steps = [step for step in bytecode if step.opname not in _LAYOUT]
    place = partial(bisect_left, [step.offset for step in steps])
    actions = [
        (step.opname, place(step.argval) if step.opcode in _JUMPS else _operand(code, step)) for step in steps
    ]
    handlers = [list(map(place, entry[:3])) for entry in bytecode.exception_entries]
    return _digest(ascii((actions, handlers)))


def _operand(code: CodeType, step: dis.Instruction) -> object:
    if step.opcode in dis.hasconst and step.arg is not None:
        return _stable(code.co_consts[step.arg])
    return step.argval, step.argrepr


def _stable(value: object) -> object:
    """What has one text in every process. All objects that may change, or show an address, are alike."""
    if isinstance(value, CodeType):
        return _digest_of_code(value)
    if isinstance(value, frozenset):  # whose order follows the hash seed
        return sorted(ascii(_stable(item)) for item in value)
    if isinstance(value, tuple):
        return tuple(map(_stable, value))
    if isinstance(value, Enum):
        return value.name, _stable(value.value)
    if isinstance(value, slice):  # a constant since Python 3.14
        return _stable(("slice", value.start, value.stop, value.step))
    return value if type(value) in _STABLE else {}


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=6).hexdigest()
