"""Fills `template.md` from the data file."""

from pathlib import Path
from string import Template

from msgspec.structs import asdict, replace

from benchmarks.functions.application import DEADLINE
from benchmarks.http.speed import CONNECTIONS, SECONDS
from benchmarks.results import Race

from . import chart, tables, wins

_CHARTS = {"benchmarks-main.svg": ("with_redis", "pages"), "benchmarks-other.svg": ("other_calls",)}


def write(scorecard, sections, folder):
    """`sections` maps each of the template's table names to its rows, whose titles replace the saved ones."""
    saved = scorecard.results
    results = {
        name: [replace(saved[row.name], title=row.title) for row in rows if row.name in saved]
        for name, rows in sections.items()
    }
    first, last = scorecard.first_day, scorecard.last_day
    text = Template(Path(__file__).with_name("template.md").read_text()).substitute(
        {name: tables.summary(section) if section else "Not measured." for name, section in results.items()},
        **asdict(scorecard.conditions),
        wins="\n".join(wins.lines([each for section in results.values() for each in section])) or "Nowhere.",
        stampede_title=sections["stampede"][0].title,
        when=f"on {first}" if first == last else f"between {first} and {last}",
        wrk_seconds=SECONDS,
        connections=CONNECTIONS,
        deadline=DEADLINE,
    )
    (folder / "benchmarks.md").write_text(text)
    for file_name, names in _CHARTS.items():
        races = [
            race for name in names for race in results[name] if isinstance(race, Race) and race.best_peer
        ]
        chart.draw(races, folder / file_name)
