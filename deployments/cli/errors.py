"""How a command fails: one line on standard error, and exit status 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer
from pydantic import ValidationError

from deployments.cli.trace import TraceError
from deployments.launch.errors import StartupError
from engine_worker.errors import LoadError, describe


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fail(describe(error))
    except (StartupError, LoadError, TraceError, ValueError, OSError, MemoryError) as error:
        fail(str(error))


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)
