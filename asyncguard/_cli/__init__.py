"""The `asyncguard` command, for whoever is on call.

stats.py, inspect.py, invalidate.py, filters.py, doctor.py    one command each
entries.py, pages.py    the two things that `inspect` shows
shared.py, output.py    what every command takes and asks, and how it prints
"""

import importlib.util
import logging
import sys


def main() -> None:
    if importlib.util.find_spec("typer") is None:
        sys.exit("asyncguard: the command needs an extra: pip install 'asyncguard[cli]'")
    sys.exit(_run())


def _run() -> int:
    import typer

    from asyncguard._cli import doctor, filters, inspect, invalidate, output, stats

    app = typer.Typer(
        help="Look into an asyncguard cache on Redis.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (stats.stats, inspect.inspect, invalidate.invalidate, filters.filters, doctor.doctor):
        app.command()(command)
    # The library's warnings speak of loaders and queues, which a command does not have.
    logging.getLogger("asyncguard").disabled = True
    try:
        return int(app(sys.argv[1:] or ["--help"], prog_name="asyncguard", standalone_mode=False) or 0)
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error, whose class moves between Typer's versions
            output.print_error(f"{error.format_message().rstrip('.')}. See --help")
            return 2
        output.print_error(str(error) or type(error).__name__)
        return 1
