"""The default `version` of a function: a digest of what its code does.

It is the same in every process that runs this code on the same release of Python, wherever the function
stands in its file, and whatever its docstring and comments say.
"""

import dis
import inspect
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache, partial
from hashlib import blake2b
from types import CodeType
from typing import Any

from asyncguard._core.variants import CODE_VERSION

_LAYOUT = frozenset({"NOP", "EXTENDED_ARG"})  # which come and go with line breaks and docstrings
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def code_version(func: Callable[..., Any]) -> str:
    # Wrappers are passed over, as tracers add theirs in some processes only.
    while isinstance(func := inspect.unwrap(func), partial):
        func = func.func
    code = getattr(func if inspect.isroutine(func) else type(func).__call__, "__code__", None)
    name = getattr(func, "__qualname__", type(func).__qualname__)
    return CODE_VERSION + (_digest_of_code(code) if isinstance(code, CodeType) else _digest(name))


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
        return _constant(code.co_consts[step.arg])
    return step.argval, step.argrepr


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return _digest_of_code(value)
    if isinstance(value, frozenset):  # whose order follows the hash seed
        return sorted(ascii(_constant(item)) for item in value)
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=6).hexdigest()
