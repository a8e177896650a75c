"""A peer for embeddings.py, in process. Each imports only its own library, so it can run from another Python.

Each line of its stdin is a JSON list of texts. It answers with the seconds that it took, and the first text's vector.
"""

import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np

THREADS = len(os.sched_getaffinity(0))
Encode = Callable[[list[str]], np.ndarray]


def sentence_transformers(model: str, batch_size: int) -> Encode:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    loaded = SentenceTransformer(model, device="cpu")
    return lambda texts: loaded.encode(texts, batch_size=batch_size)


def onnx_runtime(repository: str, batch_size: int) -> Encode:
    """The int8 export of all-MiniLM-L6-v2. Texts are sorted by their tokens, so batches have the least padding."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model_quantized.onnx"), options)

    def encode(texts: list[str]) -> np.ndarray:
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(each) for each in tokens])
        pooled = []
        for start in range(0, len(texts), batch_size):
            batch = [tokens[number] for number in order[start : start + batch_size]]
            ids = np.array([each + [0] * (len(batch[-1]) - len(each)) for each in batch], np.int64)
            mask = (ids != 0).astype(np.int64)
            rows = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            pooled.append(np.einsum("btd,bt->bd", rows, mask.astype(np.float32)))
        vectors = np.concatenate(pooled)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return encode


def mlc_engine(model: str, batch_size: int) -> Encode:
    """The server's own engine without HTTP or Ray. It packs its steps by itself."""
    from deployments import MLCEngine

    create = MLCEngine(model, "cpu").embeddings.create
    return lambda texts: np.array([each.embedding for each in create(input=texts, truncate=True).data])


PEERS = {"sentence-transformers": sentence_transformers, "onnxruntime": onnx_runtime, "MLCEngine": mlc_engine}

if __name__ == "__main__":
    peer, model, batch_size = sys.argv[1:]
    encode = PEERS[peer](model, int(batch_size))
    for line in sys.stdin:
        texts = json.loads(line)
        began = time.perf_counter()
        vectors = encode(texts)
        print(json.dumps([time.perf_counter() - began, vectors[0].tolist()]), flush=True)
