"""Writes the values that tests compare with, from Hugging Face Transformers in float32.

See docs/development.md for how to run it.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import drawings, tiny, tiny_vision

MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SMOLLM3, SMOLLM3_REVISION = "HuggingFaceTB/SmolLM3-3B", "fcdab600285a1a9288ed2b08a38e2499bb9cca79"
GRANITE, GRANITE_REVISION = "ibm-granite/granite-3.1-1b-a400m-instruct", "0da7a48b0276d500ce5922fd2b33944091fc6c09"
CHATS = [
    [{"role": "user", "content": "Why is the sky blue? Answer for a café full of 10-year-olds ☕"}],
    [
        {"role": "system", "content": "You write short Python functions."},
        {"role": "user", "content": "Reverse a list."},
        {"role": "assistant", "content": "def reverse(items):\n    return items[::-1]"},
        {"role": "user", "content": "Now one that finds the largest item."},
    ],
]
VISION_MODEL, VISION_REVISION = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
# The drawings that are shown, in how much detail, and the question.
PICTURE_CHATS = {
    "one-crop": (["house"], "low", "Describe this picture."),
    "many-crops": (["shapes"], "high", "Which shapes are there, and in which colours?"),
    "two-images": (["shapes", "house"], "low", "How do these two pictures differ? Explain."),
}


def harbour_log(tokenizer, length):
    """Made-up text of exactly `length` tokens. It ends by asking about its first line, so distant keys matter."""
    pick = random.Random(length).choice
    ships, goods = ["Heron", "Marigold", "Petrel", "Osprey", "Juniper"], ["salt", "wool", "timber", "apples", "tin"]
    lines = [
        f"On day {day} the {pick(ships)} brought {pick(range(5, 90))} crates of {pick(goods)}." for day in range(200)
    ]
    log = tokenizer.encode(" ".join(["The harbour master is called Ottoline Vance.", *lines]))
    question = tokenizer.encode("\n\nTo sum up, the harbour master is called")
    return log[: length - len(question)] + question


@torch.no_grad()
def continue_greedily(model, prompt, count, **images):
    """Ignores the end-of-text token, and recomputes everything at each step."""
    tokens, logits = [], []
    for _ in range(count):
        logits.append(model(torch.tensor([prompt + tokens]), logits_to_keep=1, **images).logits[:, -1])
        tokens.append(int(logits[-1].argmax()))
    return greedy_case(prompt, logits)


def greedy_case(prompt, logits):
    best = [zip(*each[0].log_softmax(-1).topk(5), strict=True) for each in logits]
    top_logprobs = [[[int(token), round(float(value), 5)] for value, token in each] for each in best]
    return {"prompt": prompt, "tokens": [top[0][0] for top in top_logprobs], "top_logprobs": top_logprobs}


def load(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def real_cases(name, revision, log_lengths, count):
    model = load(name, revision=revision)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    story = "Once upon a time, in a village by the"
    sources = [({"prompt_text": story}, tokenizer.encode(story))]
    sources += [
        ({"messages": chat}, tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
        for chat in CHATS
    ]
    sources += [({}, harbour_log(tokenizer, length)) for length in log_lengths]
    for source, prompt in sources:
        case = source | continue_greedily(model, prompt, count)
        yield case | {"text": tokenizer.decode(case["tokens"], skip_special_tokens=True)}


def tiny_cases():
    """Each prompt is stored as its length."""
    for variant, overrides in (tiny.VARIANTS | tiny.ARCHITECTURES).items():
        with tempfile.TemporaryDirectory() as folder:
            model = load(tiny.write_checkpoint(Path(folder), **overrides))
            length = 2000 if variant in ("linear-rope", "llama3") else 333
            yield {"variant": variant} | continue_greedily(model, tiny.random_tokens(length), 8) | {"prompt": length}
            if variant == "phi3":  # within the length that it was trained for
                yield {"variant": "phi3-short"} | continue_greedily(model, tiny.random_tokens(99), 8) | {"prompt": 99}


def load_with_encoder(name, **options):
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32, **options)
    return model, transformers.AutoProcessor.from_pretrained(name, backend="pil", **options)


def picture_cases():
    model, processor = load_with_encoder(VISION_MODEL, revision=VISION_REVISION)
    for name, (pictures, detail, question) in PICTURE_CHATS.items():
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [Image.fromarray(getattr(drawings, picture)()) for picture in pictures]
        inputs = processor(text=text, images=[images], do_image_splitting=detail != "low", return_tensors="pt")
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        case = greedy_case(inputs.input_ids[0].tolist(), model.generate(**inputs, max_new_tokens=32, **options).logits)
        source = {"name": name, "pictures": pictures, "detail": detail, "question": question}
        yield source | case | {"text": processor.decode(case["tokens"], skip_special_tokens=True)}


def tiny_vision_cases():
    """Each prompt is stored as its length."""
    for name in tiny_vision.CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            model, processor = load_with_encoder(tiny_vision.write_checkpoint(Path(folder), name))
            pieces = tiny_vision.prompt_with_crops(name)
            crops = [Image.fromarray(piece[0]) for piece in pieces if isinstance(piece, np.ndarray)]
            as_they_are = {"do_resize": False} | ({"do_image_splitting": False} if name == "idefics3" else {})
            pixels = processor.image_processor(crops, return_tensors="pt", **as_they_are).pixel_values
            rows = sum(map(len, model.get_image_features(pixels).pooler_output))
            pseudo_token_ids = [tiny_vision.IMAGE_TOKEN] * (rows // len(crops))
            prompt = [token for piece in pieces for token in (piece if isinstance(piece, list) else pseudo_token_ids)]
            case = continue_greedily(model, prompt, 8, pixel_values=pixels) | {"prompt": len(prompt)}
            yield {"variant": name, "embed_size": len(pseudo_token_ids)} | case


def write(name, header, cases):
    """One line of header, then one for each case."""
    header |= {"transformers": transformers.__version__, "torch": torch.__version__}
    lines = [json.dumps(line, separators=(",", ":")) + "\n" for line in [header, *cases]]
    (Path(__file__).parent / name).write_text("".join(lines))


if __name__ == "__main__":
    files = {
        "smollm2.jsonl": ({"model": MODEL, "revision": REVISION}, real_cases(MODEL, REVISION, (300, 2000), 32)),
        "smollm3.jsonl": (
            {"model": SMOLLM3, "revision": SMOLLM3_REVISION},
            real_cases(SMOLLM3, SMOLLM3_REVISION, (300,), 6),
        ),
        "granite-moe.jsonl": (
            {"model": GRANITE, "revision": GRANITE_REVISION},
            real_cases(GRANITE, GRANITE_REVISION, (300,), 12),
        ),
        "smolvlm.jsonl": ({"model": VISION_MODEL, "revision": VISION_REVISION}, picture_cases()),
        "tiny.jsonl": ({}, tiny_cases()),
        "tiny-vision.jsonl": ({}, tiny_vision_cases()),
    }
    for name in sys.argv[1:] or files:
        write(name, *files[name])
