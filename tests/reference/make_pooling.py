"""Writes the vectors and scores of sentence-transformers in float32, for real models and for tiny ones."""

import tempfile
from pathlib import Path

import numpy as np
import sentence_transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.reference.make_reference import write
from tests.support import tiny_pooling

EMBEDDERS = {
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "intfloat/e5-small-v2": "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}
RERANKERS = {"cross-encoder/ms-marco-MiniLM-L6-v2": "233902d25c440f23af6f7d6e94d2946bac0bee0a"}


def rounded(values):
    return np.round(np.asarray(values, np.float64), 6).tolist()


def vectors(model, texts, **options):
    return {"vectors": rounded(SentenceTransformer(str(model), device="cpu", **options).encode(texts))}


def scores(model, pairs, **options):
    return {"scores": rounded(CrossEncoder(str(model), device="cpu", **options).predict(pairs))}


def cases():
    for name, revision in EMBEDDERS.items():
        yield {"model": name, "revision": revision} | vectors(name, tiny_pooling.REAL_TEXTS, revision=revision)
    for name, revision in RERANKERS.items():
        yield {"model": name, "revision": revision} | scores(name, tiny_pooling.REAL_PAIRS, revision=revision)
    for name, write_folder in (tiny_pooling.EMBEDDERS | tiny_pooling.RERANKERS).items():
        with tempfile.TemporaryDirectory() as folder:
            write_folder(Path(folder))
            is_reranker = name in tiny_pooling.RERANKERS
            yield {"model": name} | (
                scores(folder, tiny_pooling.PAIRS) if is_reranker else vectors(folder, tiny_pooling.TEXTS)
            )


if __name__ == "__main__":
    write("pooling.jsonl", {"sentence_transformers": sentence_transformers.__version__}, list(cases()))
