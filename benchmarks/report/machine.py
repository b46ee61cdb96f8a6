"""What the figures were measured on."""

import os
import platform
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.results import OURS
from tests.support import RedisServer

_UNDERNEATH = ("redis", "hiredis", "uvloop", "uvicorn", "httptools", "starlette", "fastapi", "pydantic")


def hardware():
    memory = psutil.virtual_memory().total / 2**30
    processor = " ".join(filter(None, [_processor_model(), platform.machine()]))
    return f"{os.cpu_count()} cores ({processor}), {memory:.0f} GiB, {platform.system()}"


def software():
    with RedisServer() as redis:
        server = redis.client.info("server")["redis_version"]
    return f"Python {platform.python_version()}, Redis server {server}, {versions(_UNDERNEATH)}"


def versions(packages):
    return ", ".join(f"{package} {_version(package)}" for package in packages)


def _version(package):
    """Ours is run from this checkout, and need not be installed."""
    if package != OURS:
        return version(package)
    return tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]


def _processor_model():
    try:
        lines = subprocess.run(["lscpu"], capture_output=True, text=True).stdout.splitlines()
    except OSError:
        return platform.processor()
    return next((line.partition(":")[2].strip(" -") for line in lines if line.startswith("Model name")), "")
