"""A real ASGI server."""

import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .ports import HOST, is_listening, reserved_port
from .programs import Program

_PROJECT_ROOT = Path(__file__).parents[2]

# Each server's options, and what it logs for each worker whose lifespan has started. The log tells
# when all workers are ready, with no request that the app would count.
_SERVERS = {
    "uvicorn": ("--host {host} --port {port} --no-access-log", "Application startup complete"),
    "hypercorn": ("--bind {host}:{port}", "Running on"),
    "granian": ("--host {host} --port {port} --interface asgi", "Started worker-"),
    "gunicorn": (
        "--bind {host}:{port} --preload --no-control-socket --worker-class uvicorn.workers.UvicornWorker",
        "Application startup complete",
    ),
}


@contextmanager
def serve(app, *, server="uvicorn", env=None, workers=1):
    """Serve `"package.module:app"`, with `env` added to its environment, and yield its base URL."""
    options, started = _SERVERS[server]
    with ExitStack() as cleanup:
        port = cleanup.enter_context(reserved_port())
        output = cleanup.enter_context(tempfile.NamedTemporaryFile("a"))
        log = Path(output.name)
        options = options.format(host=HOST, port=port).split()
        program = Program(
            [sys.executable, "-m", server, *options, "--workers", str(workers), app],
            cwd=_PROJECT_ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
            stdout=output,
            stderr=output,
        )
        cleanup.callback(_show_tracebacks, log)
        cleanup.callback(program.stop)
        try:
            program.wait_until(lambda: log.read_text().count(started) >= workers and is_listening(port))
            yield f"http://{HOST}:{port}"
        except Exception as error:
            error.add_note(f"{server} logged:\n{log.read_text()}")
            raise


def _show_tracebacks(log):
    if "Traceback" in (text := log.read_text()):
        sys.stderr.write(text)
