"""Lets us see the rows of a result before the application does."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from asyncguard._sql.reads.rows import Result

_MOST_ROWS = 10_000


def look_at_result(context: Any, on_result: Callable[[Result | None], None]) -> None:
    """It gets None if the rows are streamed or too many. If the statement fails, it is not called.

    All the rows count, even if only the first is fetched: a change may make another the first.
    """
    is_streamed = context.execution_options.get("stream_results") or getattr(context, "_is_server_side", True)
    if is_streamed or context.executemany or "post_exec" in vars(context):
        on_result(None)
        return

    def post_exec() -> None:
        del context.post_exec
        context.post_exec()
        if not (columns := context.cursor.description):
            return
        rows = context.cursor.fetchmany(_MOST_ROWS + 1)
        context.cursor = _Rewound(context.cursor, rows)
        on_result(Result([column[0] for column in columns], rows) if len(rows) <= _MOST_ROWS else None)

    context.post_exec = post_exec


class _Rewound:
    """A cursor that gives again the rows that we have fetched."""

    def __init__(self, cursor: Any, rows: list[Any]) -> None:
        self._cursor, self._fetched = cursor, iter(rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def fetchone(self) -> Any:
        return next(self._fetched, None) or self._cursor.fetchone()

    def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self._cursor.arraysize if size is None else size
        rows = list(islice(self._fetched, size))
        return rows if len(rows) == size else [*rows, *self._cursor.fetchmany(size - len(rows))]

    def fetchall(self) -> list[Any]:
        return [*self._fetched, *self._cursor.fetchall()]
