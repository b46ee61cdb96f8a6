"""What the command may ask about the servers behind the store, and the processes that use them."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from asyncguard._fleet.roll_call import RollCall


class Server(Protocol):
    """None stands for what the server will not tell."""

    @property
    def name(self) -> str: ...
    @property
    def version(self) -> str | None: ...
    @property
    def latency(self) -> float | None: ...
    @property
    def eviction_policy(self) -> str | None: ...
    @property
    def used_bytes(self) -> int | None: ...
    @property
    def most_bytes(self) -> int | None: ...
    @property
    def needs_full_coverage(self) -> bool | None: ...


class Survey(Protocol):
    """Opening one raises `ConnectionError`, in one line with no password, if Redis cannot be asked."""

    @property
    def channel(self) -> str: ...

    async def servers(self) -> Sequence[Server]: ...

    async def refusal_to_write(self) -> str | None: ...

    async def misplacement(self) -> str | None: ...

    async def refusal_to_relay(self) -> str | None: ...

    async def filter_names(self) -> list[str]: ...

    async def namespaces(self) -> list[str]: ...

    def beginnings(self, part: str, size: int) -> AsyncIterator[tuple[str, bytes]]:
        """The key and the first `size` bytes of each entry whose key contains `part`."""

    async def ask(self, topic: str, names: Sequence[str], wait: float) -> RollCall:
        """Ask every process that listens. Only if one is silent does it take `wait` seconds."""
