"""The values in tests/reference. Run this module to download the models that they were made with."""

import json
from pathlib import Path

from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.data import ImageData, TokenData
from tests.support import tiny, tiny_vision


def read(name):
    return [json.loads(line) for line in (Path(__file__).parent.parent / "reference" / name).read_text().splitlines()]


_HEADER, *CASES = read("smollm2.jsonl")
MODEL, REVISION = _HEADER["model"], _HEADER["revision"]
TINY_CASES = {case["variant"]: case | {"prompt": tiny.random_tokens(case["prompt"])} for case in read("tiny.jsonl")[1:]}
_VISION_HEADER, *_PICTURE_CASES = read("smolvlm.jsonl")
VISION_MODEL, VISION_REVISION = _VISION_HEADER["model"], _VISION_HEADER["revision"]
PICTURE_CASES = {case["name"]: case for case in _PICTURE_CASES}
POOLING_CASES = {case["model"]: case for case in read("pooling.jsonl")[1:]}
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def family_case(name):
    _, case = read(f"families/{name}.jsonl")
    return case | {"prompt": tiny.random_tokens(case["prompt"])}


def fine_tune_case(name):
    (case,) = (case for case in read("fine-tunes.jsonl")[1:] if case["name"] == name)
    return case


def tiny_vision_case(name):
    (case,) = (case for case in read("tiny-vision.jsonl")[1:] if case["variant"] == name)
    pieces = tiny_vision.prompt_with_crops(name)
    inputs = [TokenData(each) if isinstance(each, list) else ImageData(each, case["embed_size"]) for each in pieces]
    return case | {"prompt": inputs}


if __name__ == "__main__":
    pooling = [(name, POOLING_CASES[name]["revision"]) for name in (EMBEDDER, RERANKER)]
    for model, revision in ((MODEL, REVISION), (VISION_MODEL, VISION_REVISION), *pooling):
        find_checkpoint(EngineConfig(model=model, revision=revision)).reader()
