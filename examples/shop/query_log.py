"""A file in which every worker notes its queries, so that they are counted apart from any cache."""

import time
from pathlib import Path
from typing import NamedTuple


class Query(NamedTuple):
    at: float
    name: str


def append(path: str, name: str) -> None:
    with open(path, "a") as log:
        log.write(f"{time.time()} {name}\n")


def read(path: Path) -> list[Query]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [Query(float(at), name) for at, name in map(str.split, lines)]
