"""Has llama.cpp's converter write a tiny file of each architecture, and SentencePiece a tiny vocabulary.

pip install sentencepiece
python -m tests.reference.make_gguf PATH/TO/llama.cpp
"""

import io
import json
import runpy
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import sentencepiece

llama_cpp = Path(sys.argv[1])
sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]

from tests.support.gguf_files import KEPT, SOURCES, write_source  # noqa: E402

TEXTS = ["Hello world", "  two spaces,\ta tab\nand a line ", "the 1,234 files' café ☕", "aaaaaaa theses these the"]


def convert(source, output):
    """The converter knows only published tokenizers, so it is told that this one is GPT-2's."""
    settings = json.loads((path := source / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    conversion = import_module("conversion")
    model = conversion.get_model_class(json.loads((source / "config.json").read_text())["architectures"][0])
    with (
        mock.patch.object(model, "get_vocab_base_pre", return_value="gpt-2"),
        mock.patch.object(model, "set_vocab", model._set_vocab_gpt2),  # noqa: SLF001
        mock.patch.object(sys, "argv", ["convert", str(source), "--outfile", str(output), "--outtype", "f16"]),
    ):
        runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


def sentence_pieces():
    lines, model = (Path(__file__).parents[2] / "README.md").read_text().splitlines(), io.BytesIO()
    as_llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=600, **as_llama
    )
    made = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(made.vocab_size())
    types = [2 if made.is_unknown(n) else 3 if made.is_control(n) else 6 if made.is_byte(n) else 1 for n in ids]
    vocabulary = {"tokens": [*map(made.id_to_piece, ids)], "scores": [*map(made.get_score, ids)], "token_type": types}
    return {
        "vocabulary": vocabulary,
        "encoded": {text: made.encode(text) for text in [*TEXTS, *filter(None, lines[:9])]},
    }


if __name__ == "__main__":
    KEPT.mkdir(exist_ok=True)
    (KEPT / "sentencepiece.json").write_text(json.dumps(sentence_pieces(), separators=",:") + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        for name in SOURCES:
            convert(write_source(Path(scratch, name), name), KEPT / f"{name}.gguf")
