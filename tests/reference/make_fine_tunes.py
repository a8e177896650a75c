"""Writes what Transformers and PEFT give from the folders of tests/support/fine_tunes.py."""

import tempfile
from pathlib import Path

import peft
import transformers
from safetensors.numpy import load_file

from tests.reference.make_reference import continue_greedily, load, write
from tests.support.fine_tunes import FINE_TUNES, MESSAGES, PROMPT, TEXT, TOKENIZERS, TOOLS, write_tokenizer


def load_with_peft(folder):
    """The adapter stays unmerged, so the numbers do not come from the arithmetic that they check."""
    base = load(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)
    base.resize_token_embeddings(300)
    model = peft.PeftModel.from_pretrained(base, folder)
    model.save_pretrained(folder / "again")
    ours, theirs = (set(load_file(each / "adapter_model.safetensors")) for each in (folder, folder / "again"))
    assert ours == theirs, f"PEFT saves other tensors than the tests write: {ours ^ theirs}"
    return model


def model_cases():
    for name, write_folder in FINE_TUNES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_folder(Path(scratch))
            model = load(folder) if (folder / "config.json").exists() else load_with_peft(folder)
            case = continue_greedily(model, PROMPT, 4)
        yield {"name": name, "tokens": case["tokens"], "top_logprobs": case["top_logprobs"]}


def tokenizer_cases():
    for name in TOKENIZERS:
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer = transformers.TokenizersBackend.from_pretrained(write_tokenizer(Path(scratch), name))
        tokens = tokenizer.encode(TEXT)
        prompts = [tokenizer.apply_chat_template(MESSAGES, tools, tokenize=False) for tools in (None, TOOLS)]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        yield {"name": name, "tokens": tokens, "text": text, "prompts": prompts}


if __name__ == "__main__":
    write("fine-tunes.jsonl", {"peft": peft.__version__}, [*tokenizer_cases(), *model_cases()])
