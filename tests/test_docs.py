"""The manual's examples run: each page's Python blocks, in order, in a process of their own."""

import ast
import asyncio
import inspect
import os
import re
import sys
import types
from pathlib import Path

import pytest

from tests.support import Worker

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


def run_examples(page, url, folder):
    os.environ.update(REDIS_URL=url, CACHE_SECRET="the secret of the examples")
    os.chdir(folder)
    module = sys.modules["example"] = types.ModuleType("example")
    code = compile("\n".join(examples_in(page)), page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(running := eval(code, vars(module))):
        asyncio.run(running)


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, redis, tmp_path):
    with Worker(run_examples, page, redis.url, tmp_path) as worker:
        worker.result()  # raises whatever an example raised, its assertions included


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
