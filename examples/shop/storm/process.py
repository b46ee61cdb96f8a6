"""A server that runs for the length of a `with` block."""

import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

_ROOT = Path(__file__).parents[3]
_PATIENCE = 30


class StormError(Exception):
    """The storm cannot go on, for a reason that needs no traceback."""


class Process:
    def __init__(self, command: Sequence[str], directory: Path, env: Mapping[str, str] | None = None) -> None:
        with tempfile.NamedTemporaryFile(dir=directory, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                command, cwd=_ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def wait_for(self, pattern: str) -> re.Match[str]:
        """Wait until its output has the pattern."""
        deadline = time.monotonic() + _PATIENCE
        while not (match := re.search(pattern, output := self._log.read_text())):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise StormError(f"{' '.join(self._process.args)} did not start:\n{output}")
            time.sleep(0.02)
        return match

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        # Its data is thrown away, and a clean exit would first work through the queued queries.
        self._process.kill()
        self._process.wait()
