"""A release's examples run unchanged. Each file in its folder `manual` is a program."""

import ast
import asyncio
import inspect
import os
import sys
import types
from pathlib import Path

import pytest

from tests import test_docs
from tests.support import Worker

PAGES = sorted(Path(__file__).parent.glob("*/manual/*.txt"))
TUTORIALS = sorted(Path(__file__).parent.glob("*/tutorial.txt"))


def run_examples(page, url, folder):
    os.environ.update(REDIS_URL=url, CACHE_SECRET="the secret of the examples")
    os.chdir(folder)
    source = page.read_text().replace("redis://localhost:6379/0", url)
    if "def test_" in source:
        Path("example.py").write_text(source)
        assert pytest.main(["-pno:asyncio", "example.py"]) == pytest.ExitCode.OK
        return
    module = sys.modules["example"] = types.ModuleType("example")
    code = compile(source, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(running := eval(code, vars(module))):
        asyncio.run(running)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parents[1].name}-{page.stem}")
def test_examples_run(page, redis, tmp_path):
    with Worker(run_examples, page, redis.url, tmp_path) as worker:
        worker.result()  # raises whatever an example raised, its assertions included


def follow_tutorial(tutorial, folder):
    test_docs.TUTORIAL = tutorial  # in this worker alone
    return test_docs.follow_tutorial(folder)


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda tutorial: tutorial.parent.name)
def test_the_tutorial_still_gets_its_answers(tutorial, tmp_path):
    with Worker(follow_tutorial, tutorial, tmp_path) as worker:
        assert worker.result() == tutorial.read_text().count("## Step")
