from pathlib import Path

import pytest

from deployments.launch.private_ray import free_port
from tests.support import engines
from tests.support.buckets import S3, SECRET, serving_store
from tests.support.servers import BIN, running


@pytest.mark.ray
@pytest.mark.large
def test_shards_read_a_bucket_with_the_users_credentials_which_ray_never_records(tiny_model, tmp_path, monkeypatch):
    (credentials := tmp_path / ".aws" / "credentials").parent.mkdir()
    credentials.write_text(f"[default]\naws_access_key_id = key-in-file\naws_secret_access_key = {SECRET}\n")
    with serving_store(S3, tmp_path, monkeypatch) as store:
        store.upload(tiny_model)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SHARED_CREDENTIALS_FILE"):
            monkeypatch.delenv(name)
        options = ["--device", "cpu", "--port", port := free_port(), "--pipeline-parallel-stages", 2]
        command = [BIN / "shardserve", "serve", store.address, "--cache-dir", tmp_path / "cache", *options]
        with running(command, port, lambda folder: {"HOME": str(tmp_path)}) as server:
            server.wait_for_output("Press Ctrl-C")
            body = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
            reply = server.post("/v1/completions", body | {"model": store.address}).json()
            ray_folder = Path(server.environment["RAY_TMPDIR"])
            logs = [path.read_bytes() for path in ray_folder.rglob("*") if path.is_file()]
            assert len(logs) > 10 and not any(SECRET.encode() in log for log in logs)
    expected = engines.generate_one(engines.create(tiny_model), [1, 2, 3], max_tokens=4)
    assert reply["choices"][0]["token_ids"] == expected.tokens
    assert store.downloads.count("model.safetensors") == 1
    assert all("key-in-file" in request.headers["Authorization"] for request in store.requests)
    assert credentials.exists()
