"""Has compressed-tensors write a model as W4A16, and prints the perplexity that Transformers gets from that folder.

python -m benchmarks.w4a16_reference HuggingFaceTB/SmolLM2-360M-Instruct NEW_FOLDER TEXT_FILE

It needs PyTorch, Transformers and compressed-tensors, and scores the same tokens as `perplexity.py`.
"""

import sys
from pathlib import Path

import torch
import transformers

from tests.reference.make_quantized import INT4, compress
from tests.reference.make_reference import load

WINDOW, WINDOWS = 512, 8


@torch.no_grad()
def main(name: str, folder: str, text_file: str) -> None:
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    compressor = compress(model, **INT4)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    compressor.update_config(folder)

    model, half = load(folder), WINDOW // 2
    tokens = torch.tensor(tokenizer.encode(Path(text_file).read_text()))
    losses = [
        torch.nn.functional.cross_entropy(
            model(window[None, :-1], logits_to_keep=half - 1).logits[0], window[half + 1 :]
        )
        for window in tokens[: WINDOW * WINDOWS].view(-1, WINDOW)
    ]
    print(f"Transformers: {torch.stack(losses).mean().exp():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
