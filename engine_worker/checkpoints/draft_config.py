"""Finds the draft model that a config names, and checks that it suits the target. This needs no TVM."""

import re

from engine_worker.checkpoints.source import Checkpoint, find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.errors import FixableError, loading
from engine_worker.text.tokenizer import Tokenizer

_SHARED = {"quantization", "kv_cache_dtype", "cache_dir", "cpu_kind", "tensor_cores", "cuda_graphs"}
# A draft model has no `revision` setting, so its version follows its name.
_VERSIONED = re.compile(r"^(.*?)(?:@([0-9a-f:]{32,}))?$", re.DOTALL)


def pinned_drafts(config: EngineConfig, target: Checkpoint) -> tuple[str, ...]:
    """Checks `additional_models`, and names its files so that they are the same in any process."""
    if not config.additional_models:
        return ()
    draft = draft_config(config, target)
    model = "@".join(filter(None, [draft.model, draft.revision]))
    return (",".join(filter(None, [model, draft.model_lib])),)


def draft_config(config: EngineConfig, target: Checkpoint) -> EngineConfig:
    model, _, model_lib = config.additional_models[0].partition(",")
    shared = config.model_dump(include=_SHARED)
    model, revision = _VERSIONED.findall(model)[0]
    own = EngineConfig(model=model, revision=revision or None, model_lib=model_lib or None, **shared)
    draft = find_checkpoint(own)
    ours, theirs = Tokenizer(draft.folder).vocabulary(), Tokenizer(target.folder).vocabulary()
    if ours != theirs:
        differing = len({token for _, token in ours.items() ^ theirs.items()})
        cause = f"the draft model {model} has another vocabulary than {config.model}: {differing} token ids differ"
        with loading("tokenizer"):
            raise FixableError(cause, "use a smaller model of the same family, or the speculative mode ngram")
    pinned = {
        **draft.pinned,
        "model_lib": str(draft.compiled.path) if draft.compiled and model_lib else None,
        "quantization": draft.quantization or own.quantization or target.quantization,
    }
    return own.model_copy(update=pinned)
