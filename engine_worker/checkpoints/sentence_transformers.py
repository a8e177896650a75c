"""Reads what sentence-transformers keeps beside a model: how to pool it, its dense layers, prompts and length."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    RootModel,
    ValidationError,
    model_validator,
)

from engine_worker.checkpoints.json_files import Settings, read_settings, validate_settings
from engine_worker.errors import FixableError, describe
from engine_worker.kernels.parameters import PoolingMode
from engine_worker.models.architectures.base import ARCHITECTURES, Architecture
from engine_worker.models.architectures.bert import Bert
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.blocks.pooling import DenseConfig, PoolingConfig

MODULES, MODEL = "modules.json", "config_sentence_transformers.json"
TRANSFORMER = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]  # the first that exists
POOLING = "1_Pooling"
DENSE = ("2_Dense", "3_Dense", "4_Dense")
POOLING_FILES = [MODULES, *TRANSFORMER, MODEL, *(f"{name}/config.json" for name in (POOLING, *DENSE))]
# Each layer of these has one kind of cache, and reads only its own.
DECODERS = ("llama", "mistral", "qwen2", "qwen3")
# Older files have a flag for each mode. Results are joined in this order.
MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

_INERT_ARGUMENTS = ("trust_remote_code", "use_fast", "padding_side")
_CLASS_NAME = BeforeValidator(lambda path: path.rpartition(".")[2] if isinstance(path, str) else path)
_ScoreActivation = Annotated[Literal["Sigmoid", "Identity"], _CLASS_NAME]


class _Module(BaseModel):
    type: Annotated[str, _CLASS_NAME]
    path: str = ""


class _Output(BaseModel):
    method_output_name: Literal["last_hidden_state", "logits"] | None = None


def _inert(arguments: dict[str, Any]) -> dict[str, Any]:
    if changes := [name for name, value in arguments.items() if name not in _INERT_ARGUMENTS and value != {}]:
        raise ValueError(f"{', '.join(changes)} cannot be overridden here")
    return arguments


_Arguments = Annotated[dict[str, Any], AfterValidator(_inert)]


class _Transformer(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[Literal["text"], _Output] = {}  # another, such as `message`, would need a chat template
    # These would change the tokens or the model.
    config_args: _Arguments = {}
    config_kwargs: _Arguments = {}
    tokenizer_args: _Arguments = {}
    processor_kwargs: _Arguments = {}
    processing_kwargs: _Arguments = {}
    tokenizer_name_or_path: None = None
    query_length: None = None
    document_length: None = None
    query_expansion: None = None


class _Tokenizer(BaseModel):
    model_max_length: float | None = Field(default=None, ge=1)  # 1e30 stands for none


class _Model(BaseModel):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: _ScoreActivation | None = None


def _known_flag(name: str) -> str:
    if name not in MODE_FLAGS:
        raise ValueError(f"must be one of {', '.join(MODE_FLAGS)}")
    return name


class _Pooling(BaseModel):
    pooling_mode: PoolingMode | tuple[PoolingMode, ...] = ()
    flags: dict[Annotated[str, AfterValidator(_known_flag)], bool] = {}
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _gather_flags(cls, given: Fields) -> Fields:
        return given | {"flags": {name: each for name, each in given.items() if name.startswith("pooling_mode_")}}

    @property
    def modes(self) -> tuple[PoolingMode, ...]:
        named = (self.pooling_mode,) if isinstance(self.pooling_mode, str) else self.pooling_mode
        return named or tuple(mode for flag, mode in MODE_FLAGS.items() if self.flags.get(flag)) or ("mean",)


class _Dense(BaseModel):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: Annotated[Literal["Tanh", "Identity"], _CLASS_NAME] = "Tanh"
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"  # a reranker's last one gives `scores`


class _Head(BaseModel):
    """The fields of `config.json` that say what the model was trained to give."""

    architectures: list[str] = []
    id2label: dict[str, Any] = {}
    num_labels: int = 2
    is_causal: bool = True
    auto_map: dict[str, Any] = {}
    sentence_transformers: _Model = _Model()
    sbert_ce_default_activation_function: _ScoreActivation = "Sigmoid"


def may_pool(folder: Path, model_type: str) -> bool:
    """A decoder whose modules have no pooling, such as Qwen3-Reranker, generates text."""
    return issubclass(ARCHITECTURES.get(model_type, Architecture), Bert) or _has_pooling_module(folder)


def pooling_types() -> list[str]:
    return [*(name for name, kind in ARCHITECTURES.items() if issubclass(kind, Bert)), *DECODERS]


def read_pooling(folder: Path, model: Architecture, fields: Fields) -> PoolingConfig | None:
    """None for a model that generates text. `fields` are those of its `config.json`."""
    if not may_pool(folder, model.model_type):
        return None
    head = validate_settings(fields, _Head, folder / "config.json")
    name = next((name for name in TRANSFORMER if (folder / name).exists()), TRANSFORMER[0])
    transformer, own = _optional(folder / name, _Transformer), _optional(folder / MODEL, _Model)
    longest = transformer.max_seq_length or _optional(folder / "tokenizer_config.json", _Tokenizer).model_max_length
    if own.default_prompt_name not in (None, *own.prompts):
        raise ValueError(f"{folder / MODEL}: default_prompt_name {own.default_prompt_name!r} is not among the prompts")
    is_classifier = any(name.endswith("ForSequenceClassification") for name in head.architectures)
    if isinstance(model, Bert) and is_classifier and not _has_pooling_module(folder):
        given = _reranker(folder, model, head, own)
    else:
        given = _embedder(folder, model, head, own)
    return PoolingConfig(
        **given,
        max_length=int(min(longest or model.positions, model.positions)),
        is_lower_case=transformer.do_lower_case,
        prompts=tuple(own.prompts.items()),
        default_prompt_name=own.default_prompt_name,
    )


def _reranker(folder: Path, model: Bert, head: _Head, own: _Model) -> Fields:
    if (labels := len(head.id2label) or head.num_labels) != 1:
        raise FixableError(f"the model classifies text into {labels} labels", "use a reranker, which has one")
    if len(modules := _modules(folder)) > 1:
        raise _unsupported(folder, modules)
    hidden, (first, second) = model.hidden_size, model.classifier_names
    dense = (
        DenseConfig(name=first, inputs=hidden, outputs=hidden, has_tanh=True),
        DenseConfig(name=second, inputs=hidden, outputs=1),
    )
    activation = own.activation_fn or head.sentence_transformers.activation_fn
    has_sigmoid = (activation or head.sbert_ce_default_activation_function) == "Sigmoid"
    return {"kind": "reranking", "modes": ("cls",), "dense": dense, "width": 1, "has_sigmoid": has_sigmoid}


def _embedder(folder: Path, model: Architecture, head: _Head, own: _Model) -> Fields:
    """Without `modules.json`, an encoder is pooled by the mean, as sentence-transformers does."""
    modules = _modules(folder)
    if not modules and not all(name.endswith(("Model", "MaskedLM", "PreTraining")) for name in head.architectures):
        cause = f"the model is for another task: architectures is {head.architectures}"
        raise FixableError(cause, "use an embedding model or a reranker")
    normalizes = bool(modules) and modules[-1].type == "Normalize"
    steps = [(module.type, module.path) for module in modules[: len(modules) - normalizes]]
    usual = [("Transformer", ""), ("Pooling", POOLING), *(("Dense", name) for name in DENSE)]
    if modules and steps != usual[: max(2, len(steps))]:
        raise _unsupported(folder, modules)
    pooling = read_settings(folder / POOLING / "config.json", _Pooling) if modules else _Pooling()
    if not pooling.include_prompt and any(own.prompts.values()):
        raise FixableError("the model leaves its prompts out of the pooling", "use one that has include_prompt on")
    if not isinstance(model, Bert):
        _check_decoder(model, head, pooling.modes)
    dense, width = [], len(pooling.modes) * model.hidden_size
    for _, name in steps[2:]:
        layer = read_settings(path := folder / name / "config.json", _Dense)
        if layer.in_features != width:
            raise ValueError(f"{path}: in_features is {layer.in_features}, but the module before it gives {width}")
        options = {"has_bias": layer.bias, "has_tanh": layer.activation_function == "Tanh"}
        dense.append(DenseConfig(name=f"{name}.linear", inputs=width, outputs=layer.out_features, **options))
        width = layer.out_features
    vectors = {"width": width, "normalizes": normalizes, "dimensions": own.truncate_dim}
    return {"kind": "embedding", "modes": pooling.modes, "dense": dense, **vectors}


def _check_decoder(model: Architecture, head: _Head, modes: tuple[PoolingMode, ...]) -> None:
    remedy = (
        f"use BERT, XLM-RoBERTa, or a causal model of one of the types {', '.join(DECODERS)} with lasttoken pooling"
    )
    if model.model_type not in DECODERS or model.vision:
        raise FixableError(f"embedding models of the type {model.model_type!r} are not supported", remedy)
    if not head.is_causal or "AutoModel" in head.auto_map:
        raise FixableError("the model has code or attention of its own, which may let a token see later ones", remedy)
    if modes != ("lasttoken",):
        raise FixableError(f"the model is a decoder with {' and '.join(modes)} pooling", remedy)


def _has_pooling_module(folder: Path) -> bool:
    return any(module.type == "Pooling" for module in _modules(folder))


def _modules(folder: Path) -> list[_Module]:
    if not (path := folder / MODULES).exists():
        return []
    try:
        return RootModel[list[_Module]].model_validate_json(path.read_text(encoding="utf-8-sig")).root
    except ValidationError as error:
        raise ValueError(f"{path}: {describe(error)}") from error


def _unsupported(folder: Path, modules: list[_Module]) -> FixableError:
    listed = ", ".join(module.path or module.type for module in modules)
    remedy = f"use a model with a Transformer, {POOLING}, up to {len(DENSE)} Dense layers and any Normalize, in order"
    return FixableError(f"{folder / MODULES} lists modules that are not supported: {listed}", remedy)


def _optional(path: Path, kind: type[Settings]) -> Settings:
    return read_settings(path, kind) if path.exists() else kind()
