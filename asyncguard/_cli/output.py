"""Text for a terminal. Anything may have come from Redis, so nothing reaches it unescaped."""

import json
import math
from collections import deque
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import typer

from asyncguard._codec.outline import Record

_COLOURS = {
    **dict.fromkeys(("ok", "fresh", "whole", "passes"), "green"),
    **dict.fromkeys(("warning", "stale", "invalidated", "unreadable", "not whole", "rejected"), "yellow"),
    "failed": "red",
}

_LONGEST_VALUE = 2000


def inert(text: str) -> str:
    """With escapes for control characters, line breaks and marks that reorder text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_rows(rows: Sequence[Sequence[str]]) -> None:
    cells = [[inert(cell) for cell in row] for row in rows]
    # A row's last cell is not padded, so a long one widens no column.
    widths = [max(map(len, column)) for column in zip_longest(*(row[:-1] for row in cells), fillvalue="")]
    for *first, last in cells:
        padded = [
            _coloured(cell) + " " * (width - len(cell)) for cell, width in zip(first, widths, strict=False)
        ]
        typer.echo("  ".join([*padded, _coloured(last)]).rstrip())


def _coloured(cell: str) -> str:
    return typer.style(cell, fg=_COLOURS[cell]) if cell in _COLOURS else cell


def print_json(document: Any) -> None:
    typer.echo(json.dumps(_as_json(document), indent=2).replace("\x7f", "\\u007f"))


def print_error(message: str) -> None:
    typer.echo(f"asyncguard: {inert(' '.join(message.split()))}", err=True)


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... (--json gives it all)"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"


def _as_json(value: Any) -> Any:
    if isinstance(value, Record):
        return {"class": value.name, "fields": _as_json(value.fields)}
    if isinstance(value, dict):
        return {key if isinstance(key, str) else str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [_as_json(item) for item in value]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
