"""The `shardserve` command."""

from deployments.cli.batch import batch
from deployments.cli.commands import app

app.command()(batch)

__all__ = ["app"]
