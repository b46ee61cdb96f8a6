import os
import subprocess
import sys
from pathlib import Path

USAGE = Path(__file__).with_name("usage.py")


def check(*command):
    environment = {**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it asks PyPI for news
    result = subprocess.run(
        [sys.executable, "-m", *command, USAGE],
        cwd=USAGE.parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_mypy_keeps_argument_and_return_types():
    check("mypy", "--strict", "--follow-imports=silent")


def test_pyright_keeps_argument_and_return_types():
    check("pyright", "--pythonpath", sys.executable)
