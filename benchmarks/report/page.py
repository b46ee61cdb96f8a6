"""Fills `template.md` with one run's results."""

from datetime import date
from pathlib import Path
from string import Template

from benchmarks import adapters
from benchmarks.functions.application import DEADLINE
from benchmarks.http import adapters as http_adapters
from benchmarks.http.speed import CONNECTIONS, SECONDS, URLS
from benchmarks.results import Race

from . import chart, machine, tables


def write(sections, effort, folder):
    """`sections` maps each of the template's table names to its results."""
    results = [result for section in sections.values() for result in section]
    libraries = dict.fromkeys(setup.library for setup in (*adapters.SETUPS, *http_adapters.SETUPS))
    text = Template(Path(__file__).with_name("template.md").read_text()).substitute(
        {name: tables.summary(section) for name, section in sections.items()},
        shortfalls="\n".join(tables.shortfalls(results)) or "In this run, nowhere.",
        every_rate=tables.every_rate([result for result in results if isinstance(result, Race)]),
        function_setups=_setups(adapters.SETUPS),
        page_setups=_setups(http_adapters.SETUPS),
        stampede_title=sections["stampede"][0].title,
        date=date.today(),
        hardware=machine.hardware(),
        software=machine.software(),
        libraries=machine.versions(libraries),
        rounds=effort.rounds,
        seconds=effort.seconds,
        wrk_seconds=SECONDS,
        connections=CONNECTIONS,
        urls=URLS,
        deadline=DEADLINE,
    )
    (folder / "benchmarks.md").write_text(text)
    chart.draw([*sections["main_paths"], *sections["pages"]], folder / "benchmarks-main.svg")
    chart.draw(sections["other_paths"], folder / "benchmarks-other.svg")


def _setups(setups):
    rows = [[setup.tier.value, setup.label, setup.description] for setup in setups]
    return tables.table(["For", "Set-up", "How"], rows)
