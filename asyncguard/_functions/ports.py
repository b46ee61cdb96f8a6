"""What a cached function needs to know of the sessions and connections that it is given. `_sql` tells it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from asyncguard._core.context.choices import Choices


class Databases(Protocol):
    @property
    def joiners(self) -> Mapping[type, Callable[[Any], Choices] | None]:
        """`join_before_a_hit` for one argument, by its type. For most types it is None."""

    def join_transactions(self, values: Iterable[object]) -> Choices:
        """Make the caller a part of the transactions of these values, and of their attributes.

        Gives what each of those sessions has chosen.
        """

    def join_before_a_hit(self, values: Iterable[object]) -> Choices:
        """The same at less cost: it searches only the types in which that has found one."""

    def is_driver(self, value: object) -> bool:
        """Whether it is a driver's connection, which must be asked what its transaction has done."""

    async def ask_before_call(self) -> None:
        """Find out whether the transactions that were just joined have only read."""

    def ask_before_blocking_call(self) -> None: ...

    async def ask_after_load(self, connections: Iterable[object]) -> None:
        """If a loader has left writes on one of these, its value is for its own caller alone."""

    def ask_after_blocking_load(self, connections: Iterable[object]) -> None: ...
