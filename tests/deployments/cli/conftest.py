import shlex
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from deployments.cli import commands
from deployments.settings.serve import ServeSettings


@pytest.fixture
def launch(monkeypatch):
    """Runs `shardserve serve` up to where it would look for the model."""
    started = []
    monkeypatch.setattr(commands, "show_logs", lambda: None)
    monkeypatch.setattr(ServeSettings, "pinned", lambda self: self)
    monkeypatch.setattr(commands, "serve_until_signalled", lambda *arguments: started.append(arguments))

    def run(line):
        result = CliRunner().invoke(commands.app, ["serve", *shlex.split(line)], catch_exceptions=False)
        settings, host, port = started.pop() if started else (None, None, None)
        given = settings and settings.model_dump(mode="json", exclude_unset=True)
        return SimpleNamespace(given=given, address=(host, port), lines=result.output.splitlines(), result=result)

    return run
