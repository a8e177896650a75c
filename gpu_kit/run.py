"""Checks and measures this machine's first GPU, within nine minutes."""

import argparse
import os
import platform
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

from gpu_kit import results
from gpu_kit.contents import Contents
from gpu_kit.schedule import schedule
from gpu_kit.summary import has_failed, summary
from gpu_kit.supervisor import run_stages


def main() -> int:
    contents = Contents.read()
    stages = schedule(contents.plan)
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Stages: {', '.join(s.name for s in stages)}.")
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only the stages whose names contain one of these")
    names = parser.parse_args().names
    if unknown := [name for name in names if not any(name in stage.name for stage in stages)]:
        parser.error(f"no stage is named {unknown[0]!r}; see --help")
    if not platform.python_version().startswith(f"{contents.python}."):
        parser.error(f"this kit is for Python {contents.python}, and this is {platform.python_version()}")

    folder = Path(os.environ.get("OUT") or "gpu-kit-results").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "results.jsonl"
    versions = {"python": platform.python_version(), "libc": platform.libc_ver()[1], "cores": os.cpu_count()}
    results.append(path, {"stage": "", "kind": "kit", "commit": contents.commit, **versions})

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a stage that is aborted would dump gigabytes
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    chosen = [each for each in stages if not names or any(name in each.name for name in names)]
    is_complete = False
    with suppress(KeyboardInterrupt):
        run_stages(chosen, path, contents.plan.total_s)
        is_complete = True

    everything = results.read(path)
    own = everything[max(n for n, each in enumerate(everything) if each["kind"] == "kit") :]
    text = summary(own)
    (folder / "summary.txt").write_text(text)
    sys.stdout.write(f"\n{text}\nEvery result is in {path.name}, in {os.environ.get('OUT') or folder.name}.\n")
    return int(has_failed(own) or not is_complete)
