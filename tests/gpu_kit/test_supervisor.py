import socket
import sys
from pathlib import Path

import psutil

from gpu_kit import results
from gpu_kit.contents import ROOT
from gpu_kit.summary import has_failed, summary
from gpu_kit.supervisor import Stage, run_stages


def stage(name, code, budget_s=60):
    command = [sys.executable, "-c", f"from gpu_kit.results import *; import os, subprocess, time\n{code}"]
    return Stage(name, command, budget_s, {"PYTHONPATH": str(ROOT)})


def test_a_crash_a_hang_an_error_and_a_missing_tool_cost_only_their_own_stages(tmp_path):
    stages = [
        stage("crash", "record('early', value=1); os.abort()", 10**6),
        stage("hang", "record('child', pid=subprocess.Popen(['sleep', '999']).pid); time.sleep(999)", 3),
        Stage("missing", ["no-such-tool"], 10**6),
        stage("error", "with check('a'): require(False, 'wrong')\nwith check('b'): pass", 10**6),
    ]
    run_stages(stages, tmp_path / "results", total_s=200)

    written = results.read(tmp_path / "results")
    assert [(each["stage"], each.get("outcome", each["kind"])) for each in written] == [
        *[("crash", "early"), ("crash", "exited with status -6")],
        *[("hang", "child"), ("hang", "ran out of time")],
        *[("missing", "skipped"), ("missing", "ended")],
        *[("error", "failure"), ("error", "passed"), ("error", "ended")],
    ]
    assert "line 2 in <module>" in written[3]["output"]
    children = [each for each in psutil.process_iter(["status"]) if each.pid == written[2]["pid"]]
    assert all(each.info["status"] == psutil.STATUS_ZOMBIE for each in children)
    assert has_failed(written) and not has_failed(written[4:6])
    assert "skipped: no-such-tool is not installed" in summary(written)
    assert "FAILED error, a: AssertionError('wrong')" in summary(written)


def test_no_stage_starts_once_the_time_is_up(tmp_path):
    run_stages([stage("late", "record('ran')")], tmp_path / "results", total_s=0)
    assert [each.get("reason") for each in results.read(tmp_path / "results")] == ["no time was left", None]


def test_what_is_shared_names_neither_the_host_nor_its_folders(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.example.org")
    monkeypatch.setenv("HOME", "/home/ann lee")
    text = f'node7:12 NCCL, "{ROOT}/gpu_kit/run.py", /home/ann lee/x, /data/ann/lib.so, {Path.cwd()} at 3 GB/s'
    assert results.shareable(text) == 'HOST:12 NCCL, ".../gpu_kit/run.py", .../x, .../lib.so, ... at 3 GB/s'


def test_the_summary_gives_speeds_over_their_baselines():
    point = {"matrix": "out", "rows": 64}
    times = {"tokens_per_s": 1, "first_token_ms": 2, "decode_step_ms": 3}
    text = summary(
        [
            {"kind": "machine", "copy_gb_per_s": 3000},
            {"kind": "workload", "format": "q4", "name": "solo", "decode_gb_per_s": 2100, **times},
            {"kind": "matmul", "format": "q4", **point, "tile": "shipped", "is_picked": True, "microseconds": 20},
            {"kind": "matmul", "format": "q4", **point, "tile": "other", "is_picked": False, "microseconds": 8},
            {"kind": "cublas", **point, "microseconds": 10},
            {"kind": "attention", "case": "decode", "microseconds": 40},
            {"kind": "sdpa", "case": "decode", "microseconds": 30},
        ]
    )
    lines = {" ".join(line.split()) for line in text.splitlines()}
    assert {"q4 solo 1 2 3 0.70", "q4 out 0.50/1.25", "target 0.9", "64 other", "decode 40 30 0.75"} <= lines
