"""A batch goes on where it stopped, and never loses or mixes results."""

import os
import resource
import shutil
import signal
from contextlib import closing
from unittest.mock import patch

import pytest

from deployments.batch.output import Output
from engine_worker.engine import Engine
from tests.support import tiny
from tests.support.batches import request, results, run, started, texts, wait_for_lines, write
from tests.support.servers import wait_until
from tests.support.sizes import cases

LINES = [request(number) for number in range(6)]


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert run(tiny_model, write(folder / "in", LINES), folder / "out").exit_code == 0
    return folder


@pytest.fixture
def files(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return tmp_path / "in", tmp_path / "out"


@pytest.mark.parametrize("count", cases([3000, 10_000], 3000))
def test_killed_half_way(count, tiny_model, tmp_path):
    """The lines are 40 MB, so memory would show it if they or their results were kept."""
    width = 40_000_000 // count
    lines = [request(number, max_tokens=2) | {"custom_id": str(number).zfill(width)} for number in range(count)]
    source, target, scratch = write(tmp_path / "in", lines), tmp_path / "out", tmp_path / "scratch"
    flags = "--max-total-sequence-length", "4096"
    scratch.mkdir()
    with started(tiny_model, source, target, *flags, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        wait_for_lines(process, target, count // 2)
    before = target.read_bytes().rpartition(b"\n")[0]
    assert process.returncode == -signal.SIGKILL and before.count(b"\n") < count
    wait_until(lambda: not list(scratch.glob("shardserve-batch*")))

    with started(tiny_model, source, target, *flags) as process:
        peak = wait_for_lines(process, target, count)
        assert process.wait() == 0
    assert target.read_bytes().startswith(before) and f"{count} of {count} lines answered" in process.log.read_text()
    answers = texts(target)
    assert sorted(answers) == [line["custom_id"] for line in lines] and len(set(answers.values())) > 500

    with started(tiny_model, write(tmp_path / "some", lines[::10]), tmp_path / "whole", *flags) as process:
        for_a_tenth = wait_for_lines(process, tmp_path / "whole", count // 10)
    assert peak - for_a_tenth < 10e6
    assert texts(tmp_path / "whole") == {line["custom_id"]: answers[line["custom_id"]] for line in lines[::10]}


@pytest.mark.parametrize("cut", [lambda it: it[:5], lambda it: it[:-9], lambda it: it[:-1], lambda it: b"\0" * 9])
def test_a_line_that_was_cut_short(cut, tiny_model, files, finished):
    *whole, last = files[1].read_bytes().splitlines(keepends=True)
    files[1].write_bytes(b"".join(whole[:3]) + cut(last))
    assert run(tiny_model, *files).exit_code == 0
    assert texts(files[1]) == texts(finished / "out") and files[1].read_bytes().startswith(b"".join(whole[:3]))


def test_a_finished_batch_loads_no_model_and_a_copy_of_the_model_is_the_same(tiny_model, files, finished, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy", copy_function=shutil.copy)
    with patch("deployments.batch.replica.Replica", None):
        result = run(copy, *files)
    assert result.exit_code == 0 and "6 of 6 lines answered (6 in earlier runs)" in result.stderr
    assert files[1].read_bytes() == (finished / "out").read_bytes()


def test_lines_may_be_added_moved_and_mended(tiny_model, files, finished, tmp_path):
    (source, target), link = files, tmp_path / "link"
    link.symlink_to(target)
    target.chmod(0o600)
    write(source, [b"{", request(6, temperature=-1), *reversed(LINES)])
    for _ in range(2):
        assert run(tiny_model, source, link).exit_code == 3 and len(results(target)) == 8
    write(source, [request(7), request(6), *LINES])
    assert run(tiny_model, source, link).exit_code == 0 and len(texts(target)) == len(results(target)) == 8
    assert target.read_bytes().startswith((finished / "out").read_bytes()) and target.stat().st_mode & 0o777 == 0o600
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out", "link"} and link.is_symlink()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda source, target: write(source, [*LINES[:5], request(5, prompt="new")]), "line 6 of {source} has chang"),
        (lambda source, target: write(source, LINES[1:]), 'custom_id "r0", which {source} does not have'),
        (lambda source, target: target.write_bytes(2 * target.read_bytes()), "line 7 of {target} answers"),
        (lambda source, target: target.write_text("my notes"), "line 1 of {target} is not a result"),
        (lambda source, target: shutil.copy(source, target), "line 1 of {target} is not a result"),
        (lambda source, target: target.write_bytes(b'{"id":\n' + target.read_bytes()), "is not a result"),
        (lambda source, target: (target.unlink(), target.hardlink_to(source)), "{target} is the input"),
    ],
)
def test_an_output_of_something_else_is_left_alone(change, cause, tiny_model, files):
    source, target = files
    change(source, target)
    before = target.read_bytes()
    result = run(tiny_model, source, target)
    assert result.exit_code == 1 and cause.format(source=source, target=target) in result.stderr
    assert target.read_bytes() == before


def test_another_model_does_not_go_on(tiny_model, files, tmp_path):
    tuned = tiny.write_checkpoint(tmp_path / "tuned", lambda weights: weights["lm_head.weight"].fill(0.5))
    for result in (run(tuned, *files), run(tiny_model, *files, "--quantization", "q4")):
        assert result.exit_code == 1 and "was answered with another model" in result.stderr


def test_an_output_that_cannot_be_resumed(tiny_model, files, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a plain file" in run(tiny_model, files[0], tmp_path / "pipe").stderr
    assert "No such file or directory" in run(tiny_model, files[0], tmp_path / "missing" / "out").stderr


def test_one_run_at_a_time_even_after_the_file_is_rewritten(tiny_model, files):
    files[1].write_bytes(files[1].read_bytes()[:-9])
    with closing(Output(files[1])) as first:
        assert "another batch is writing" in run(tiny_model, *files).stderr
        assert len(list(first.answers())) == 5
        first.keep_only_answers()
        assert "another batch is writing" in run(tiny_model, *files).stderr
        files[1].unlink()
        with pytest.raises(ValueError, match="removed or replaced"):
            first.append(b"{}\n")


def test_ctrl_c_and_a_full_disk_leave_only_whole_answers(tiny_model, tmp_path):
    lines = [request(number, max_tokens=50, ignore_eos=True) for number in range(1000)]
    source, target = write(tmp_path / "in", lines), tmp_path / "out"
    with started(tiny_model, source, target, "--max-num-sequence", "8") as process:
        wait_for_lines(process, target, 5)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130
    count, log = len(results(target)), process.log.read_text()
    assert f"{1000 - count} are left. Run the same command again" in log and "Traceback" not in log

    with started(tiny_model, source, target, "--max-num-sequence", "8") as process:
        wait_for_lines(process, target, count + 1)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (target.stat().st_size + 20_000,) * 2)
        assert process.wait() == 1
    assert f"error: cannot write {target}: File too large; the results so far are kept" in process.log.read_text()
    assert {each["response"]["body"]["usage"]["completion_tokens"] for each in results(target)} == {50}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_lost_engine_stops_the_run_and_fails_no_line(tiny_model, files):
    files[1].unlink()
    with patch.object(Engine, "step", side_effect=RuntimeError("broken")):
        result = run(tiny_model, *files)
    assert result.exit_code == 1 and "6 are left" in result.stderr and "error: The engine has stopped." in result.stderr
    assert results(files[1]) == []
