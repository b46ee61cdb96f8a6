"""What is kept out of logs, spans and `inspect`. A secret is known by the name of its parameter or field."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from asyncguard._bounded import BoundedDict

HIDDEN = "<hidden>"

_WORD = (
    r"(?i:pass(?:word|wd|phrase|code)|pwd|secret|token|jwt|bearer|credential|authorization|cookie|signature"
    r"|(?:api|access|auth|private|session|signing)[_-]?key|session[_-]?id|(?<![a-z])(?:otp|totp|cvv))s?(?![a-z])"
)
_NAME = re.compile(_WORD)
_QUOTED = r"""b?'(?:[^'\\]|\\.)*+'|b?"(?:[^"\\]|\\.)*+\""""
# As in a default key, a key that was typed by hand, or a URL or a dict in an error.
_NAMED_VALUE = re.compile(
    rf"""({_WORD}[\w-]{{0,40}}['"]?(?:[=:]|(?<=['"]): ))(?:{_QUOTED}|\S)\S*?(?=,\w+=|&|\)?(?:\s|$))"""
)

Shape: TypeAlias = tuple[tuple[str, ...], tuple[str, ...]]
"""A template's literals before its first secret, and after it."""

SHAPES: BoundedDict[Shape, None] = BoundedDict(10_000)


def is_secret(name: str) -> bool:
    return _NAME.search(name) is not None


def note_template(literals: Sequence[str], fields: Sequence[str]) -> None:
    """A key or tag such as "session:abc" does not name its parameter, so only its template can tell."""
    first = next((index for index, field in enumerate(fields) if is_secret(field)), None)
    if first is not None:
        SHAPES.put((tuple(literals[: first + 1]), tuple(literals[first + 1 :])), None)


def masked(name: str, shapes: Iterable[Shape] | None = None) -> str:
    """A key or a tag as it may be shown."""
    for shape in list(SHAPES) if shapes is None else shapes:
        if found := re.fullmatch(_pattern(shape), name, re.DOTALL):
            name = found["before"] + HIDDEN + (found["after"] or "")
    return masked_text(name)


def masked_text(text: str) -> str:
    return _NAMED_VALUE.sub(rf"\1{HIDDEN}", text)


def _pattern(shape: Shape) -> str:
    (first, *before), (*between, last) = shape

    def fields(literals: list[str]) -> str:
        return "".join(f"(?>.+?{re.escape(literal)})" for literal in literals)

    # A partition may come first, and a variant's digest last. A long key and a family are cut short.
    return (
        f"(?P<before>(?:[^:]*:)??{re.escape(first)}{fields(before)})"
        f"(?:{fields(between)}.+?(?P<after>{re.escape(last)}(?: [0-9a-f]{{24}})?)|.+%#[0-9a-f]+|[^:]+:)"
    )
