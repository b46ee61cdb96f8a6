"""The manual: each example runs as a file of its own, and the tutorial shows what its app answers."""

import argparse
import asyncio
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support import Worker

ROOT = Path(__file__).parent.parent
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]
GENERATED = ("benchmarks.md", "reference.md")
FOR_MAINTAINERS = ("architecture.md", "benchmarks.md", "formats.md")
USER_PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if page.name not in FOR_MAINTAINERS]
INTERNAL_WORDS = re.compile(
    r"\b(?:aside|borrow(?:ed)?|bundle|circle|famil(?:y|ie)|fence|fleet|flight|ledger|pin(?:ned)?"
    r"|(?<!hash )slot|stand-in|tick|tier|(?:a|its|one|take) turn|variant|wave)s?\b",
    re.IGNORECASE,
)


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    if page != TUTORIAL
    for number, code in enumerate(blocks(page.read_text(), "python"), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_as_a_file(name, redis, tmp_path):
    (file := tmp_path / "example.py").write_text(code := EXAMPLES[name])
    command = [sys.executable, *(["-m", "pytest", "-pno:asyncio"] if "def test_" in code else []), file]
    result = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, "REDIS_URL": redis.url}, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout


async def replay(app, transcript):
    """Each `curl` gives the lines that follow it. With `-i`, they are among its headers."""
    curl = argparse.ArgumentParser()
    curl.add_argument("url")
    curl.add_argument("-i", action="store_true")
    curl.add_argument("-X", default="GET")
    curl.add_argument("-H", action="append", default=[], type=lambda header: header.split(": "))
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client,
    ):
        for command, shown in re.findall(r"\$ curl (.*)\n(.*)", transcript):
            asked = curl.parse_args(shlex.split(command))
            response = await client.request(asked.X, f"http://{asked.url}", headers=asked.H)
            headers = [f"{name}: {value}" for name, value in response.headers.items()]
            assert shown in (headers if asked.i else [response.text]), (command, headers, response.text)


def follow_tutorial(folder):
    os.chdir(folder)
    file, steps = Path("shop.py"), 0
    for step in TUTORIAL.read_text().split("\n## "):
        for code in blocks(step, "python"):
            with file.open("a") as shop:
                shop.write(code)
            asyncio.run(
                replay(runpy.run_path(file, run_name="shop")["app"], "".join(blocks(step, "console")))
            )
            steps += 1
    return steps


def test_the_tutorial_shows_what_its_app_answers(tmp_path):
    with Worker(follow_tutorial, tmp_path) as worker:
        assert worker.result() == 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)
def test_a_user_page_has_no_word_of_the_internals(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`|<a id=.*?>", "", page.read_text())  # Code shows names and output.
    assert INTERNAL_WORDS.findall(prose) == []


def test_the_reference_is_what_the_docstrings_say():
    script = runpy.run_path(ROOT / "scripts/reference.py")
    assert script["PAGE"].read_text() == script["text"](), "run python scripts/reference.py"


def test_the_written_pages_stay_short():
    written = [page for page in (ROOT / "docs").glob("*.md") if page.name not in GENERATED]
    assert sum(len(page.read_text().split()) for page in written) <= 20_000
