"""The files of a model folder other than its weights."""

from engine_worker.checkpoints.mlc_config import MLC_CONFIG
from engine_worker.checkpoints.model_config import HF_CONFIG, PROCESSOR_CONFIGS
from engine_worker.checkpoints.sentence_transformers import POOLING_FILES

CONFIG_FILES = [HF_CONFIG, MLC_CONFIG, "generation_config.json"]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
TEMPLATE_FILES = [
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
]
SETTINGS_FILES = [*CONFIG_FILES, *TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_CONFIGS, *POOLING_FILES]
