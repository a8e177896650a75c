"""The values in tests/reference. Run this module to download the model they were made with."""

import json
from pathlib import Path

from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from tests.support import tiny


def _read(name):
    return [json.loads(line) for line in (Path(__file__).parent.parent / "reference" / name).read_text().splitlines()]


_HEADER, *CASES = _read("smollm2.jsonl")
MODEL, REVISION = _HEADER["model"], _HEADER["revision"]
TINY_CASES = {
    case["variant"]: case | {"prompt": tiny.random_tokens(case["prompt"])} for case in _read("tiny.jsonl")[1:]
}

if __name__ == "__main__":
    find_checkpoint(EngineConfig(model=MODEL, revision=REVISION)).reader()
