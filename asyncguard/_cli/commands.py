"""The list of commands, and how any of them fails."""

import logging
import sys

import typer

from asyncguard._cli.doctor import doctor
from asyncguard._cli.filters import filters
from asyncguard._cli.inspect import inspect
from asyncguard._cli.invalidate import invalidate
from asyncguard._cli.output import print_error
from asyncguard._cli.stats import stats

app = typer.Typer(
    help="Look into an asyncguard cache on Redis.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (stats, inspect, invalidate, filters, doctor):
    app.command()(_command)


def run() -> int:
    # The library's warnings speak of loaders and queues, which a command does not have.
    logging.getLogger("asyncguard").disabled = True
    try:
        return int(app(sys.argv[1:] or ["--help"], prog_name="asyncguard", standalone_mode=False) or 0)
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error, whose class moves between Typer's versions
            print_error(f"{error.format_message().rstrip('.')}. See --help")
            return 2
        print_error(str(error) or type(error).__name__)
        return 1
