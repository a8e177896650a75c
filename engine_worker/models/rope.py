"""The table of rotary position embeddings."""

import numpy as np

from engine_worker.models.config import RopeConfig


def rotation_table(rope: RopeConfig, head_size: int, positions: int) -> np.ndarray:
    """[position, cosines then sines]. Angles are rounded to float32, as they were in training."""
    frequencies = rope.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    if rope.rope_type == "linear":
        frequencies /= rope.factor
    elif rope.rope_type == "llama3":
        # Slow waves are stretched, fast ones kept, and those between are blended.
        turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
        frequencies *= kept + (1 - kept) / rope.factor
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
    return np.concatenate([np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)], 1, dtype=np.float32)
