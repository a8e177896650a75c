"""Writes Transformers' answers for the checkpoints in tests/support/families: all, or those that are named."""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.reference.make_reference import continue_greedily, write
from tests.support import tiny
from tests.support.families import FAMILIES


def load(folder, config):
    kind = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    # An encoder's weights may be left out, since only text is compared.
    missing = [name for name in report["missing_keys"] if not any(part in name for part in ENCODERS)]
    assert not missing and not report["mismatched_keys"], report
    return model


ENCODERS = ("vision", "visual", "audio", "multi_modal")

if __name__ == "__main__":
    for name in sys.argv[1:] or FAMILIES:
        family = FAMILIES[name]
        with tempfile.TemporaryDirectory() as folder:
            model = load(family.write(Path(folder)), family.config)
            case = continue_greedily(model, tiny.random_tokens(family.prompt_length), 8)
        write(f"families/{name}.jsonl", {}, [case | {"prompt": family.prompt_length}])
