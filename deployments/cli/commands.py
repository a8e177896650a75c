"""The `shardserve` command. TVM takes seconds to import, so only the commands that need it do."""

import asyncio
import json
import shlex
import signal
from contextlib import suppress
from dataclasses import asdict, astuple
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import rich
import typer
from rich.table import Column, Table

from deployments.cli.bench import ALL_WORKLOADS, WORKLOADS, BenchError, measure
from deployments.cli.errors import fail, plain_errors
from deployments.cli.flags import takes_settings
from deployments.cli.serve_command import ServeCommand
from deployments.cli.trace import fetch, format_explanation, omissions
from deployments.launch.server import serve_until_signalled
from deployments.settings.api import KEY_VARIABLE
from deployments.settings.logs import show_logs
from deployments.settings.serve import ServeSettings
from engine_worker.config import EngineConfig

# No rich markup, because its boxed help truncates long flags.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

WorkloadName = StrEnum("WorkloadName", list(ALL_WORKLOADS))  # type: ignore[misc]
_FORMATS = ("quantization", "kv_cache_dtype")
_SHARD_COUNTS = ("tensor_parallel_shards", "pipeline_parallel_stages")
_CACHE_SETTINGS = ("max_single_sequence_length", "max_num_sequence", "gpu_memory_utilization")
_SLOT_SETTINGS = ("enable_lora", "max_loras", "max_lora_rank")


@app.command(cls=ServeCommand)
@takes_settings(*ServeSettings.model_fields)
def serve(
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port to listen on.")] = 8000,
    **settings: Any,
) -> None:
    """Serve MODEL behind an OpenAI-compatible API. Starts Ray, unless a cluster is running."""
    show_logs()
    with plain_errors(), suppress(KeyboardInterrupt):
        serve_until_signalled(ServeSettings(**settings).pinned(), host, port)


@app.command()
@takes_settings(*EngineConfig.model_fields, "device", "overrides")
def chat(**settings: Any) -> None:
    """Chat with MODEL in the terminal. The mode is interactive unless it is set."""
    from deployments.cli.chat import chat
    from deployments.embedded.mlc_engine import MLCEngine

    with plain_errors():
        pinned = ServeSettings(**settings).pinned()
        config = pinned.engine_config()
        if "mode" not in pinned.model_fields_set:
            config = config.model_copy(update={"mode": "interactive"})
        with MLCEngine(pinned.model, pinned.device, engine_config=config) as engine:
            chat(engine)


@app.command(name="compile")
@takes_settings("model", "revision", *_FORMATS, *_SHARD_COUNTS, "device", "tensor_cores", "cache_dir")
def compile_model(
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write. It must be new or empty.")],
    target: Annotated[
        list[str] | None,
        typer.Option(help="A kind of processor, such as avx2, or a GPU, such as sm_90. May be repeated."),
    ] = None,
    **settings: Any,
) -> None:
    """Write a folder that serves MODEL with no download and no compiler. Without --target, it is for this machine."""
    from engine_worker.compiler.compiled_folder import write_compiled_folder
    from engine_worker.compiler.targets import target_named
    from engine_worker.devices.selection import open_device

    show_logs()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the partial folder is removed
    with plain_errors():
        if target and (settings["device"] or settings["tensor_cores"] is not None):
            raise ValueError("--target names the hardware, so leave out --device and --tensor-cores; see sm_90-plain")
        targets = [target_named(name) for name in dict.fromkeys(target or [])]
        pinned = ServeSettings(**settings).pinned()
        config = pinned.engine_config()
        manifest = write_compiled_folder(config, targets or open_device(pinned.device, config, 1).targets[:1], output)
    print(f"Compiled in {manifest.quantization} for {', '.join(manifest.targets)}. To serve it:\n")
    print(f"  shardserve serve {shlex.quote(str(output))}")


@app.command(cls=ServeCommand)
@takes_settings(*ServeSettings.model_fields)
def validate(**settings: Any) -> None:
    """Take MODEL through the six loading stages, without Ray, and say how each went."""
    from deployments.cli.validate import validate

    show_logs()
    with plain_errors():
        report = validate(ServeSettings(**settings))
    print(report)
    raise typer.Exit(1 if report.failure else 0)


@app.command()
@takes_settings("model", "revision", *_FORMATS, *_SHARD_COUNTS, *_CACHE_SETTINGS, *_SLOT_SETTINGS)
def plan(
    *,
    memory: Annotated[float, typer.Option(min=0, max=1e6, metavar="GIB", help="The memory that each shard has.")] = 80,
    cpu: Annotated[bool, typer.Option("--cpu", help="Plan for CPUs, and not for GPUs.")] = False,
    **settings: Any,
) -> None:
    """Print each shard's weights and the KV cache that fits. Without shard counts, find the smallest layout."""
    from deployments.cli.plan import plan

    with plain_errors():
        print(
            plan(
                EngineConfig(**{name: value for name, value in settings.items() if value is not None}), memory, not cpu
            )
        )


@app.command()
def bench(
    url: Annotated[str, typer.Argument(help="An OpenAI-compatible server, such as http://127.0.0.1:8000.")],
    workload: Annotated[
        list[WorkloadName] | None, typer.Option(help="May be repeated. Unset, all but document run.")
    ] = None,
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
        fail(str(error))
    if as_json:
        print(json.dumps({name: asdict(result) for name, result in results.items()}))
        return
    headings = ("tokens/s", "first token ms", "between tokens ms", "p99 between ms")
    table = Table("workload", *(Column(heading, justify="right") for heading in headings))
    for name, result in results.items():
        table.add_row(name, *(f"{value:.1f}" for value in astuple(result)))
    rich.print(table)


@app.command()
def trace(
    url: Annotated[str, typer.Argument(help="The server.")] = "http://127.0.0.1:8000",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write. [default: trace.json]")
    ] = None,
    request_id: Annotated[str | None, typer.Option(metavar="ID", help="Save only this request.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Save only the last so many seconds.")] = None,
    explain: Annotated[str | None, typer.Option(metavar="ID", help="Print where this request's time went.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar=KEY_VARIABLE, help="The server's key.")] = None,
) -> None:
    """Save a server's trace, or explain one request. An ID is a reply's id, or the X-Request-Id sent with it."""
    with plain_errors():
        if explain is not None:
            if request_id is not None or seconds is not None:
                raise ValueError("--explain names its request, so leave out --request-id and --seconds")
            print(format_explanation(json.loads(asyncio.run(fetch(url, "explain", api_key, request_id=explain)))))
        if explain is None or output:
            content = asyncio.run(fetch(url, "trace", api_key, request_id=explain or request_id, seconds=seconds))
            path = output or Path("trace.json")
            path.write_bytes(content)
            saved = f"Saved {path} ({len(content) / 1e6:.1f} MB). Open it at https://ui.perfetto.dev."
            print(saved, *omissions(content), sep="\n")
