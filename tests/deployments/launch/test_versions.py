"""Deploying again restarts a model's groups if its local files have been rewritten, and only then."""

import shutil

from deployments.launch.versions import group_version
from deployments.settings.serve import ServeSettings
from tests.support import tiny
from tests.support.adapters import write_adapter
from tests.support.gguf_files import KEPT


def version(model, **settings):
    return group_version(ServeSettings(model=str(model), **settings).pinned())


def test_an_adapter_its_base_and_a_draft_model_all_count(tmp_path):
    base, draft = (tiny.write_checkpoint(tmp_path / name) for name in ("base", "draft"))
    adapter = write_adapter(tmp_path / "lora", base)
    speculation = {"speculative_mode": "small_draft", "additional_models": [str(draft)]}
    versions = [version(adapter, **speculation)]
    for path in (base / "model.safetensors", adapter / "adapter_model.safetensors", draft / "model.safetensors"):
        path.touch()
        versions.append(version(adapter, **speculation))
    assert len({*versions}) == 4 and version(adapter, **speculation) == versions[-1]


def test_a_gguf_file_counts_and_its_neighbours_do_not(tmp_path):
    first = version(path := shutil.copy(KEPT / "llama.gguf", tmp_path / "model.gguf"))
    shutil.copy(KEPT / "qwen3.gguf", tmp_path / "other.gguf")
    assert version(path) == first
    shutil.copy(KEPT / "qwen3.gguf", path)
    assert version(path) != first
