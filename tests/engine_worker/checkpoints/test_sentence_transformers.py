"""What is read from a sentence-transformers folder, and which folders are refused."""

import json

import pytest

from engine_worker.checkpoints.model_config import read_model_config
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.errors import LoadError
from tests.support import tiny, tiny_pooling
from tests.support.tiny_pooling import bert, bert_reranker, every_mode, module, qwen3, xlm_roberta


def edit(folder, name, change):
    path = folder / name
    tiny.write_json(path, json.loads(path.read_text()) | change if isinstance(change, dict) else change)


def test_an_encoder_without_modules_is_pooled_by_the_mean(tmp_path):
    pooling = read_model_config(tiny_pooling.write_encoder(tmp_path)).pooling
    assert (pooling.kind, pooling.modes, pooling.normalizes, pooling.max_length) == ("embedding", ("mean",), False, 200)


def test_the_length_never_passes_the_positions(tmp_path):
    (xlm_roberta(tmp_path) / "sentence_bert_config.json").unlink()
    edit(tmp_path, "tokenizer_config.json", {"model_max_length": 1000000000000000019884624838656})
    assert read_model_config(tmp_path).pooling.max_length == 200  # RoBERTa's first two are not used


def test_an_older_name_of_the_transformers_file(tmp_path):
    edit(every_mode(tmp_path), "sentence_bert_config.json", {"tokenizer_args": {"padding_side": "left"}})
    (tmp_path / "sentence_bert_config.json").rename(tmp_path / "sentence_roberta_config.json")
    pooling = read_model_config(tmp_path).pooling
    assert (pooling.max_length, pooling.is_lower_case) == (100, True)


def test_a_flag_that_is_off_in_quotes(tmp_path):
    edit(bert(tmp_path), "1_Pooling/config.json", {"pooling_mode_cls_token": "false"})
    assert read_model_config(tmp_path).pooling.modes == ("mean",)


def test_files_with_a_byte_order_mark(tmp_path):
    clean = read_model_config(every_mode(tmp_path))
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_model_config(tmp_path) == clean


def test_a_decoder_whose_modules_do_not_pool_generates_text(tmp_path):
    edit(qwen3(tmp_path), "modules.json", [module(0, "Transformer"), module(1, "LogitScore")])
    assert read_model_config(tmp_path).pooling is None


def test_a_rerankers_activation(tmp_path):
    assert read_model_config(bert_reranker(tmp_path)).pooling.has_sigmoid
    edit(tmp_path, "config.json", {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}})
    assert not read_model_config(tmp_path).pooling.has_sigmoid


@pytest.mark.parametrize(
    ("write", "name", "change", "message"),
    [
        (bert, "modules.json", [module(0, "Transformer"), module(1, "SpladePooling")], "1_SpladePooling"),
        (bert, "modules.json", [module(0, "Transformer"), module(1, "Pooling") | {"path": "../x"}], "not supported"),
        (bert, "modules.json", "none", "modules.json"),
        (bert, "1_Pooling/config.json", {"include_prompt": False}, "leaves its prompts out"),
        (bert, "1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        (bert, "config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        (bert, "config_sentence_transformers.json", {"default_prompt_name": "title"}, "not among the prompts"),
        (every_mode, "2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "activation_function"),
        (every_mode, "3_Dense/config.json", {"module_output_name": "scores"}, "module_output_name"),
        (qwen3, "sentence_bert_config.json", {"config_args": {"is_causal": False}}, "is_causal cannot be"),
        (bert, "sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 9}}}, "processing_kwargs"),
        (bert, "config.json", {"model_type": "mpnet"}, "'mpnet'.* bert, xlm-roberta, roberta, llama, mistral, qwen2"),
        (bert, "1_Pooling/config.json", {"pooling_mode_last_token": True}, "pooling_mode_last_token.*one of"),
        (bert, "sentence_bert_config.json", {"tokenizer_name_or_path": "other/model"}, "tokenizer_name_or_path"),
        (bert, "sentence_bert_config.json", {"query_length": 32}, "query_length"),
        (bert, "sentence_bert_config.json", {"modality_config": {"text": {"method_output_name": "x"}}}, "output_name"),
        (every_mode, "3_Dense/config.json", {"in_features": 71}, "gives 70"),
        (bert_reranker, "config.json", {"id2label": {"0": "no", "1": "yes"}}, "into 2 labels"),
        (bert_reranker, "config.json", {"architectures": ["BertForTokenClassification"]}, "another task"),
        (qwen3, "1_Pooling/config.json", {"pooling_mode": "mean"}, "decoder with mean pooling"),
        (qwen3, "config.json", {"is_causal": False}, "see later ones"),
        (qwen3, "config.json", {"model_type": "granite"}, "'granite' are not supported"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, write, name, change, message):
    edit(write(tmp_path), name, change)
    with pytest.raises(LoadError, match=message):
        find_checkpoint(EngineConfig(model=str(tmp_path)))
