"""Tiny embedding models and rerankers. The reference script uses them too, so no product imports."""

import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny

TEXTS = [
    "Crème BRÛLÉE in São Paulo",
    "🙂👍🏽 so good",
    "北京是中国的首都。",
    "word",
    "",
    " a <pad> b ",
    "so long, " * 70,
]
QUERIES = ["Where is São Paulo?", "首都 " * 60]  # the second is too long beside the last text
PAIRS = [(QUERIES[0], text) for text in TEXTS if text] + [(QUERIES[1], TEXTS[-1]), (QUERIES[1], "word")]
# For real models. The last text passes the longest length of each, and so is cut to it.
HARBOUR = " ".join(f"On day {day}, {day * 7 % 23} ships left the harbour with grain for Lisbon." for day in range(50))
REAL_TEXTS = [*TEXTS[:-1], "São Paulo is the largest city of Brazil, and lies in its south-east.", HARBOUR]
REAL_PAIRS = [(QUERIES[0], text) for text in REAL_TEXTS if text] + [(QUERIES[1], TEXTS[2]), (HARBOUR, HARBOUR[99:])]

ENCODER = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 202,
    "type_vocab_size": 2,
    "pad_token_id": 0,
}
ROBERTA = {"model_type": "xlm-roberta", "type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
PROMPTS = {"prompts": {"query": "query: ", "passage": "passage: "}}
ALL_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def module(number, kind):
    path = f"{number}_{kind}" if number else ""
    return {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}


def write_modules(folder, pooling, *, hidden=96, dense=(), normalizes=True, settings=None, **transformer):
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes]
    tiny.write_json(folder / "modules.json", [module(number, kind) for number, kind in enumerate(kinds)])
    tiny.write_json(folder / "sentence_bert_config.json", {"max_seq_length": 200} | transformer)
    tiny.write_json(folder / "config_sentence_transformers.json", settings or {})
    (folder / "1_Pooling").mkdir()
    tiny.write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": hidden} | pooling)
    for number, (inputs, outputs, activation, bias) in enumerate(dense, start=2):
        (own := folder / f"{number}_Dense").mkdir()
        fields = {"in_features": inputs, "out_features": outputs, "bias": bias, "activation_function": activation}
        tiny.write_json(own / "config.json", fields)
        shapes = {"linear.weight": (outputs, inputs)} | ({"linear.bias": (outputs,)} if bias else {})
        save_file(_draw(shapes), own / "model.safetensors")
    return folder


def write_encoder(folder, prefix="", head=(), **overrides):
    """`head` has the name and the outputs of each of its layers."""
    folder.mkdir(parents=True, exist_ok=True)
    config = ENCODER | overrides
    hidden, width = config["hidden_size"], config["intermediate_size"]
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    shapes = {f"{prefix}embeddings.{name}_embeddings.weight": (config[size], hidden) for name, size in tables.items()}
    layers = {"embeddings.LayerNorm": (hidden,)}
    for number in range(config["num_hidden_layers"]):
        own = {
            f"attention.{name}": (hidden, hidden) for name in ("self.query", "self.key", "self.value", "output.dense")
        }
        own |= {"intermediate.dense": (width, hidden), "output.dense": (hidden, width)}
        own |= {"attention.output.LayerNorm": (hidden,), "output.LayerNorm": (hidden,)}
        layers |= {f"encoder.layer.{number}.{name}": shape for name, shape in own.items()}
    layers = {prefix + name: shape for name, shape in layers.items()} | {name: (n, hidden) for name, n in head}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    save_file(_draw(shapes), folder / "model.safetensors")
    tiny.write_json(folder / "config.json", config)
    first, second, end = ("<s>", 0), ("</s>", int(config["model_type"] == "bert")), ("</s>", 0)
    middle = [end] if config["model_type"] == "bert" else [end, end]
    _write_tokenizer(folder, [first, ("A", 0), end], [first, ("A", 0), *middle, ("B", second[1]), second])
    return folder


def _write_tokenizer(folder, single, pair):
    def template(pieces):
        return [{"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": n}} for name, n in pieces]

    tokenizer = tiny.byte_tokenizer()
    # Byte 1 gives its number to RoBERTa's padding.
    vocab = tokenizer["model"]["vocab"]
    vocab["<pad>"] = vocab.pop(next(text for text, token in vocab.items() if token == 1))
    vocab |= {"<s>": 256, "</s>": 257}
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 1, "content": "<pad>"})
    special = {name: {"id": name, "ids": [token], "tokens": [name]} for name, token in (("<s>", 256), ("</s>", 257))}
    tokenizer["post_processor"] |= {"single": template(single), "pair": template(pair), "special_tokens": special}
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "model_max_length": 200}
    names = ["input_ids", *["token_type_ids"] * any(n for _, n in pair), "attention_mask"]
    tiny.write_json(folder / "tokenizer_config.json", settings | {"model_input_names": names})


def _draw(shapes):
    random = np.random.RandomState(0)

    def draw(name, shape):
        if len(shape) == 2:
            return random.normal(0, 1.5 / shape[1] ** 0.5, shape)
        return random.uniform(0.5, 1.5, shape) if name.endswith("weight") else random.normal(0, 0.2, shape)

    return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}


def bert(folder):
    return write_modules(write_encoder(folder), {"pooling_mode_mean_tokens": True}, settings=PROMPTS)


def every_mode(folder):
    dense = [(576, 70, "torch.nn.modules.activation.Tanh", True), (70, 40, "torch.nn.modules.linear.Identity", False)]
    options = {"settings": PROMPTS | {"default_prompt_name": "passage"}, "do_lower_case": True, "max_seq_length": 100}
    return write_modules(write_encoder(folder), {"pooling_mode": ALL_MODES}, dense=dense, normalizes=False, **options)


def xlm_roberta(folder):
    write_encoder(folder, **ROBERTA, architectures=["XLMRobertaModel"], hidden_size=128, num_attention_heads=2)
    return write_modules(folder, {"pooling_mode_cls_token": True}, hidden=128)


def qwen3(folder):
    tiny.write_checkpoint(folder, model_type="qwen3", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True)
    _write_tokenizer(folder, [("A", 0), ("</s>", 0)], [("A", 0), ("B", 0), ("</s>", 0)])
    return write_modules(folder, {"pooling_mode_lasttoken": True}, settings=PROMPTS)


def bert_reranker(folder):
    head = ("bert.pooler.dense", 96), ("classifier", 1)
    return write_encoder(folder, "bert.", head, architectures=["BertForSequenceClassification"], **ONE_LABEL)


def xlm_roberta_reranker(folder):
    head = ("classifier.dense", 96), ("classifier.out_proj", 1)
    classes = ["XLMRobertaForSequenceClassification"]
    return write_encoder(folder, "roberta.", head, **ROBERTA, architectures=classes, **ONE_LABEL)


EMBEDDERS = {write.__name__: write for write in (bert, every_mode, xlm_roberta, qwen3)}
RERANKERS = {write.__name__: write for write in (bert_reranker, xlm_roberta_reranker)}
