import socket
import subprocess

import pytest

from deployments.launch.private_ray import free_port
from tests.support import tiny
from tests.support.servers import BIN, shardserve_serve

pytestmark = pytest.mark.ray


@pytest.mark.large
def test_a_shard_that_cannot_load_ends_the_command_with_the_cause(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, lambda weights: weights.pop("model.norm.weight"))
    with shardserve_serve(folder) as server:
        assert server.process.wait(240) == 1
        cause = "error: loading failed at the weights stage: the checkpoint has no tensor model.norm.weight"
        assert cause in server.output.splitlines()


def failure(*arguments):
    result = subprocess.run([BIN / "shardserve", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tensor-parallel-shards", 7], "1 to 5"),
        (["--prefill-chunk-size", 0], "prefill_chunk_size"),
        (["--quantization", "q3"], "q0f32"),
    ],
)
def test_bad_settings_are_refused_before_ray_starts(tiny_model, options, message):
    assert message in failure("serve", tiny_model, *options)


def test_a_taken_port_is_refused(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in failure("serve", tiny_model, "--port", taken.getsockname()[1])


def test_bench_without_a_server():
    assert "no answer from" in failure("bench", f"http://127.0.0.1:{free_port()}")
