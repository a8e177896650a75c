"""Tells whether two runs of a batch have the same model, without loading it."""

import os

import xxhash

from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.errors import loading

SAMPLES, SAMPLE_BYTES = 256, 4096  # of each file of weights


def model_digest(settings: ServeSettings) -> str:
    """It is the same for a copy of a folder, on any machine and in any layout."""
    checkpoint = find_checkpoint(settings)
    digest = xxhash.xxh3_64(repr((settings.quantization, settings.chat_template)).encode())
    if pooling := checkpoint.model.pooling:  # these change a vector, and the weights do not show them
        digest.update(f"{pooling.model_dump_json()} {settings.max_single_sequence_length}".encode())
    for module in sorted(settings.lora_modules, key=lambda each: each.name):
        digest.update(repr((module.name, module.digest)).encode())
    if all(each.version for each in checkpoint.snapshots):  # its weights may never be on this node
        digest.update(str(checkpoint.pinned["revision"]).encode())
        return digest.hexdigest()
    with loading("weights"):
        for path in sorted(checkpoint.reader().files):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                    digest.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    return digest.hexdigest()
