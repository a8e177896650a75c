import subprocess

import requests

from tests.support import local_api
from tests.support.servers import BIN


def test_the_document_has_the_request_bodies(api):
    document = requests.get(f"{api.url}/openapi.json").json()
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]
    name = body["schema"]["$ref"].rpartition("/")[2]
    assert {"messages", "tools", "top_k"} <= set(document["components"]["schemas"][name]["properties"])
    assert {"/v1/messages", "/v1/messages/count_tokens"} <= set(document["paths"])  # so schemathesis covers them


def test_schemathesis_finds_no_server_error(tiny_model, tmp_path):
    with local_api.serving(tiny_model, max_single_sequence_length=64) as api:
        options = ["--seed=1", "--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=15", "--no-shrink"]
        command = [BIN / "schemathesis", "run", f"{api.url}/openapi.json", *options, "--suppress-health-check=all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        assert api.metrics()["finished_requests"] > 0  # so not everything was refused
        assert api.chat(max_tokens=1).usage.completion_tokens == 1
