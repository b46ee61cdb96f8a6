import json
import logging
import sys

import pytest

from asyncguard._cli import main


@pytest.fixture
def command(monkeypatch, capsys, redis):
    """Runs it in this process, and gives its output, or the one line of its failure."""
    monkeypatch.setenv("REDIS_URL", redis.url)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["asyncguard", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        assert (exit.value.code, len(err.splitlines())) == (status, bool(status)), err
        assert (out + err).replace("\n", "").isprintable()
        return err if status else json.loads(out) if "--json" in arguments else out

    yield run
    logging.getLogger("asyncguard").disabled = False
