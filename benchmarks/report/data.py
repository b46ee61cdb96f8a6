"""The data file: every figure on the page, and what it was measured on."""

import re
from datetime import date

import msgspec

from benchmarks import adapters
from benchmarks.http import adapters as http_adapters
from benchmarks.results import DrillResult, OverloadResult, Race, SpaceResult, StampedeResult, TrafficResult

from . import machine

FILE_NAME = "benchmarks.json"


class Conditions(msgspec.Struct, frozen=True):
    hardware: str
    software: str
    libraries: str
    rounds: int
    seconds: float

    @classmethod
    def here(cls, effort):
        libraries = dict.fromkeys(setup.library for setup in (*adapters.SETUPS, *http_adapters.SETUPS))
        return cls(
            machine.hardware(), machine.software(), machine.versions(libraries), effort.rounds, effort.seconds
        )


class Scorecard(msgspec.Struct):
    conditions: Conditions
    first_day: date = msgspec.field(default_factory=date.today)
    last_day: date = msgspec.field(default_factory=date.today)
    results: dict[
        str, Race | SpaceResult | TrafficResult | StampedeResult | OverloadResult | DrillResult
    ] = {}

    @classmethod
    def read(cls, folder):
        return msgspec.json.decode((folder / FILE_NAME).read_bytes(), type=cls)

    def add(self, result):
        self.results[result.name], self.last_day = result, date.today()

    def write(self, folder):
        text = msgspec.json.format(msgspec.json.encode(self), indent=1).decode()
        rounds_on_one_line = re.sub(r"\[\n[\d\s.,]+\]", lambda found: "".join(found[0].split()), text)
        (folder / FILE_NAME).write_text(rounds_on_one_line + "\n")
