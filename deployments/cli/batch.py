"""`shardserve batch`: its arguments, progress bar, summary and exit status."""

import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from tqdm import tqdm

from deployments.cli.errors import fail, plain_errors
from deployments.cli.flags import takes_settings
from deployments.client.engine_client import EngineLostError
from deployments.settings.logs import show_logs
from deployments.settings.serve import ServeSettings
from engine_worker.config import EngineConfig
from engine_worker.images.settings import ImageSettings

if TYPE_CHECKING:
    from deployments.batch.job import Job, Tally

SOME_FAILED, INTERRUPTED = 3, 130  # 1 is an error that stops the batch, and 2 a wrong command line
LOG_INTERVAL_S = 30  # between two drawings of the bar, when it goes to a file

_SETTINGS = (
    *(name for name in EngineConfig.model_fields if name != "model"),
    *(name for name in ImageSettings.model_fields if name != "max_held_image_bytes"),
    *("device", "overrides", "replicas", "cpus_per_shard", "accelerator_type"),
    *("served_model_name", "chat_template", "split_special_tokens", "lora_modules"),
)


@takes_settings(*_SETTINGS)
def batch(
    model: Annotated[str, typer.Argument(help=ServeSettings.model_fields["model"].description)],
    source: Annotated[
        Path, typer.Argument(metavar="IN", exists=True, dir_okay=False, help="Requests in OpenAI's batch format.")
    ],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="The file of results. It is resumed if it exists.")],
    **settings: Any,
) -> None:
    """Answer a file of requests, without a server. Run it again to go on after an interruption."""
    from deployments.batch.job import Job

    show_logs()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with plain_errors(), Job.open(ServeSettings(model=model, **settings).pinned(), source, target) as job:
            try:
                _run(job)
            finally:
                typer.echo(_summary(job.tally, target), err=True)
    except EngineLostError as error:
        fail(str(error))
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    raise typer.Exit(SOME_FAILED if job.tally.failed else 0)


def _run(job: "Job") -> None:
    tally, interval = job.tally, 0.1 if sys.stderr.isatty() else LOG_INTERVAL_S
    # With a delay, the bar is first drawn at a result, and not amid the log of loading.
    bar = tqdm(total=tally.lines, initial=tally.earlier, unit="line", mininterval=interval, miniters=1, delay=1)
    with bar, closing(job.run()) as results:
        for _ in results:
            if tally.answered <= 1:
                bar.unpause()  # or the loading would count in its rate
            bar.set_postfix(failed=tally.failed, refresh=False)
            bar.update()


def _summary(tally: "Tally", target: Path) -> str:
    lines = [_printable(message) for _, message in tally.first_failures]
    if more := tally.failed - len(lines):
        lines.append(f"And {more} more.")
    earlier = f" ({tally.earlier} in earlier runs)" if tally.earlier else ""
    answered = f"{tally.earlier + tally.answered} of {tally.lines} lines answered{earlier}"
    lines.append(f"{target}: {answered}, {tally.failed} failed.")
    if tally.left:
        lines.append(f"{tally.left} are left. Run the same command again to go on.")
    return "\n".join(lines)


def _printable(message: str) -> str:
    """A message may quote its request, whose escapes must not reach the terminal."""
    return "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in message)
