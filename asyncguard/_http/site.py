"""What the rules of one middleware have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asyncguard._core.engine import Engine
from asyncguard._http.rules.sharing import Lists


@dataclass(slots=True)
class Site:
    engine: Engine
    lists: Lists
    owner: Callable[[], str]  # see owner.py
    compress: bool
    lifespan_state: dict[str, Any] = field(default_factory=dict)  # the part of `request.state` that all share

    def on_lifespan(self, state: dict[str, Any]) -> None:
        self.lifespan_state = state  # which the app is about to fill
