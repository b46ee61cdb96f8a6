"""What the rules of one middleware have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field

from asyncguard._core.engine import Engine
from asyncguard._http.sharing.carriers import Common
from asyncguard._http.sharing.headers import Lists
from asyncguard._http.sharing.identity import Tenants
from asyncguard._http.sharing.refusals import Refusals


@dataclass(slots=True)
class Site:
    engine: Engine
    lists: Lists
    common: Common
    owner: Callable[[], str]  # see owner.py
    compress: bool
    version: str | int | None = None  # of each rule that has none
    tenants: Tenants = field(init=False)
    refusals: Refusals = field(init=False)

    def __post_init__(self) -> None:
        self.tenants = Tenants(self.engine)
        self.refusals = Refusals(self.lists)
