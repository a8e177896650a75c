"""The `shardserve` command."""

import asyncio
import json
from dataclasses import asdict, astuple
from enum import StrEnum
from typing import Annotated, Any, NoReturn

import rich
import typer
from pydantic import ValidationError
from rich.table import Column, Table

from deployments.bench import WORKLOADS, BenchError, measure
from deployments.flags import takes_settings
from deployments.logs import show_logs
from deployments.server import StartupError, serve_until_signalled
from deployments.settings import ServeSettings
from engine_worker.errors import LoadError, describe

# Plain help, because the boxed kind cuts long flags short.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

WorkloadName = StrEnum("WorkloadName", list(WORKLOADS))  # type: ignore[misc]


@app.command()
@takes_settings(*ServeSettings.model_fields)
def serve(
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port to listen on.")] = 8000,
    **settings: Any,
) -> None:
    """Serve MODEL behind an OpenAI-compatible API. Starts Ray, unless a cluster is running."""
    show_logs()
    try:
        serve_until_signalled(ServeSettings(**settings).pinned(), host, port)
    except ValidationError as error:
        _fail(describe(error))
    except (StartupError, LoadError, ValueError, ConnectionError) as error:
        _fail(str(error))
    except KeyboardInterrupt:
        pass


@app.command()
def bench(
    url: Annotated[str, typer.Argument(help="An OpenAI-compatible server, such as http://127.0.0.1:8000.")],
    workload: Annotated[list[WorkloadName] | None, typer.Option(help="Run only these. May be repeated.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each workload; the median one is shown.")] = 3,
    model: Annotated[str | None, typer.Option(help="Unset, it is the first that the server lists.")] = None,
    vocab_size: Annotated[int, typer.Option(min=40, help="Prompts are random token ids below this.")] = 32000,
    api_key: Annotated[str | None, typer.Option(envvar="SHARDSERVE_BENCH_API_KEY", help="The server's key.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure a server's throughput, time to first token and time between tokens."""
    token_ids = range(vocab_size // 32, vocab_size)  # the lowest ids tend to be special tokens
    try:
        results = asyncio.run(measure(url, [*map(str, workload or WORKLOADS)], repeats, model, token_ids, api_key))
    except BenchError as error:
        _fail(str(error))
    if as_json:
        print(json.dumps({name: asdict(result) for name, result in results.items()}))
        return
    headings = ("tokens/s", "first token ms", "between tokens ms", "p99 between ms")
    table = Table("workload", *(Column(heading, justify="right") for heading in headings))
    for name, result in results.items():
        table.add_row(name, *(f"{figure:.1f}" for figure in astuple(result)))
    rich.print(table)


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)
