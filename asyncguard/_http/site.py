"""What the rules of one middleware have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asyncguard._core.engine import Engine
from asyncguard._http.rules.sharing import Lists
from asyncguard._http.tenants import Tenants


@dataclass(slots=True)
class Site:
    engine: Engine
    lists: Lists
    owner: Callable[[], str]  # see owner.py
    compress: bool
    version: str | int | None = None  # of each rule that has none
    tenants: Tenants = field(init=False)
    lifespan_state: dict[str, Any] = field(default_factory=dict)  # the part of `request.state` that all share

    def __post_init__(self) -> None:
        self.tenants = Tenants(self.engine)

    def on_lifespan(self, state: dict[str, Any]) -> None:
        self.lifespan_state = state  # which the app is about to fill
