"""Batch files, and the command that runs them."""

import json
import signal
import subprocess
from contextlib import contextmanager, suppress
from unittest.mock import patch

import psutil
from typer.testing import CliRunner

from deployments.cli import app
from tests.support.servers import BIN, START_TIMEOUT_S, wait_until


def request(number, url="/v1/completions", **body):
    """A seeded line that samples."""
    usual = {"prompt": f"é {number}", "max_tokens": 4} if url == "/v1/completions" else {}
    return {"custom_id": f"r{number}", "method": "POST", "url": url, "body": {"seed": number} | usual | body}


def write(path, lines):
    """Bytes are written as they are, and anything else as JSON."""
    encoded = (each if isinstance(each, bytes) else json.dumps(each, ensure_ascii=False).encode() for each in lines)
    path.write_bytes(b"".join(each + b"\n" for each in encoded))
    return path


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(path):
    """Each completion by its custom_id, which must come once."""
    answered = [each for each in results(path) if not each["error"]]
    found = {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in answered}
    assert len(found) == len(answered)
    return found


def run(*arguments):
    """In this process."""
    with patch.object(signal, "signal"), patch("deployments.cli.batch.show_logs"):
        return CliRunner().invoke(app, ["batch", *map(str, arguments), "--device", "cpu"], catch_exceptions=False)


@contextmanager
def started(model, source, target, *flags, **options):
    """In a process of its own, whose output is in `log`."""
    log = target.with_suffix(".log")
    with log.open("wb") as file:
        command = [BIN / "shardserve", "batch", model, source, target, "--device", "cpu", *flags]
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **options)
    process.log = log
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_lines(process, target, count):
    """Returns the most memory that the process was seen to take meanwhile."""

    def has_them():
        nonlocal peak, offset, lines
        has_ended = process.poll() is not None
        if not has_ended:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
        with suppress(FileNotFoundError), target.open("rb") as file:
            file.seek(offset)
            lines, offset = lines + file.read().count(b"\n"), file.tell()
        assert lines >= count or not has_ended, process.log.read_text()
        return lines >= count

    peak = offset = lines = 0
    wait_until(has_them, START_TIMEOUT_S)
    return peak
