"""LoRA adapters over HTTP: named in the settings, in a folder or a bucket, and loaded by an operator."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest

from deployments.embedded.runtime import EmbeddedRuntime
from deployments.frontend.adapters import folder as adapter_folder
from deployments.settings.serve import ServeSettings
from engine_worker.engine import adapter_store
from tests.support import buckets, local_api, served_adapters, tiny
from tests.support.adapters import write_adapter

OPERATOR, TENANT = ({"Authorization": f"Bearer {key}"} for key in ("none", "tenant-key"))


@contextmanager
def serving(model, **settings):
    settings = ServeSettings(model=str(model), served_model_name="base", **served_adapters.SETTINGS | settings)
    runtime = EmbeddedRuntime(settings, "cpu", enable_tracing=False)
    try:
        with local_api.listening(runtime, settings, [runtime.frontend]) as api:
            yield api
    finally:
        runtime.close()


@pytest.fixture(scope="module")
def root(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(["fixed", "other", "offered/first", "offered/café au lait"]):
        write_adapter(root / name, tiny_model, seed)
    (root / "offered" / "logs").mkdir()
    (root / "offered" / "unreadable").symlink_to("x" * 300)  # permissions would not stop root
    (root / "keys.toml").write_text('[acme]\nkey = "tenant-key"')
    return root


@pytest.fixture(scope="module")
def api(tiny_model, root):
    access = {"api_key": "none", "keys_file": root / "keys.toml", "allow_runtime_lora_updating": True}
    offers = {"lora_modules": [f"sql={root / 'fixed'}"], "lora_folder": str(root / "offered")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapter_folder, "FRESH_S", 0)
        with serving(tiny_model, **access, **offers) as api:
            yield api


def reply(api, model, **options):
    return api.complete(**{"model": model, "prompt": tiny.random_tokens(40), "max_tokens": 4, "logprobs": 1} | options)


def answer(api, model, **options):
    return reply(api, model, **options).choices[0].logprobs.token_logprobs


def load(api, name, path, headers=OPERATOR, **fields):
    return api.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)} | fields, headers=headers)


def unload(api, name, headers=OPERATOR):
    return api.post("/v1/unload_lora_adapter", {"lora_name": name}, headers=headers)


def test_adapters_are_listed_and_chosen_by_model(api):
    listed = {each.id: getattr(each, "parent", None) for each in api.client.models.list()}
    assert listed == {"base": None, "sql": "base", "first": "base", "café au lait": "base"}
    assert api.client.models.retrieve("sql").id == "sql"
    assert len({tuple(answer(api, name)) for name in listed}) == 4
    assert answer(api, "base:first") == answer(api, "first")
    assert api.chat(model="sql", max_tokens=1).model == "sql"
    assert api.client.responses.create(model="first", input="Hi", max_output_tokens=1).model == "first"
    message = {"model": "sql", "messages": local_api.HI, "max_tokens": 1}
    assert api.post("/v1/messages", message, headers=TENANT).json()["model"] == "sql"
    assert api.post("/tokenize", {"model": "sql", "prompt": "Hi"}, headers=TENANT).json()["count"] == 3


def test_other_names_are_not_found_and_none_leads_out_of_the_folder(api, root):
    for name in (
        "nope",
        "logs",
        "../other",
        "first/../../other",
        str(root / "other"),
        "base:../other",
        ".",
        "a\0b",
        "x" * 5000,
    ):
        with pytest.raises(openai.NotFoundError, match="These are: base, sql") as refusal:
            answer(api, name)
        assert refusal.value.code == "model_not_found"


def test_an_operator_loads_replaces_and_unloads(api, root):
    assert load(api, "new", root / "fixed").text == "Success: LoRA adapter 'new' added successfully."
    assert answer(api, "new") == answer(api, "sql")
    assert "load_inplace" in load(api, "new", root / "other").json()["error"]["message"]
    assert load(api, "new", root / "other", load_inplace=True).ok
    replaced = reply(api, "new")
    assert replaced.usage.prompt_tokens_details.cached_tokens == 0
    assert replaced.choices[0].logprobs.token_logprobs != answer(api, "sql")
    assert replaced.system_fingerprint != reply(api, "sql").system_fingerprint
    assert reply(api, "new").usage.prompt_tokens_details.cached_tokens == 32
    assert [unload(api, "new").status_code for _ in range(2)] == [200, 404]
    with pytest.raises(openai.NotFoundError):
        answer(api, "new")


def test_what_the_routes_refuse(api, root):
    assert load(api, "new", root / "other", TENANT).status_code == unload(api, "sql", TENANT).status_code == 403
    assert load(api, "new", root / "other", {}).status_code == 401
    for name, path in (
        ("base", "other"),
        ("sql", "other"),
        ("", "other"),
        ("a\nb", "other"),
        ("new", "missing"),
        ("new", "."),
    ):
        assert load(api, name, root / path, load_inplace=True).status_code == 400
    assert unload(api, "sql").status_code == 400
    assert "new" not in [each.id for each in api.client.models.list()]


def test_the_routes_are_off_by_default(tiny_model, root):
    with serving(tiny_model) as api:
        for refusal in (load(api, "new", root / "other"), unload(api, "new")):
            assert refusal.status_code == 403 and "allow_runtime_lora_updating" in refusal.text
            assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in refusal.text


def test_a_store_that_refuses_does_not_pass_an_earlier_download_off_as_new(api, root, tmp_path, monkeypatch):
    with buckets.serving_store(buckets.S3, tmp_path, monkeypatch) as store:
        store.upload(root / "fixed")
        assert load(api, "nightly", store.address).ok
        store.outage = lambda request, reply: (403, {}, b"")
        assert "could not be read" in load(api, "nightly", store.address, load_inplace=True).json()["error"]["message"]
    assert unload(api, "nightly").ok


def poison(weights):
    next(iter(weights.values()))[0, 0] = np.nan


def for_a_wider_base(weights):
    weights.update({name: np.hstack([each, each]) for name, each in weights.items() if "lora_A" in name})


def in_eight_bits(weights):
    weights.update({name: each.astype("float8_e4m3fn") for name, each in weights.items()})


def on_an_expert(weights):
    weights.update({name.replace("mlp.", "mlp.experts.0."): each for name, each in weights.items()})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"r": 64}, "its rank is 64, and max_lora_rank is 32"),
        ({"modules_to_save": ["lm_head"]}, "it replaces lm_head.weight"),
        ({"edit_weights": on_an_expert}, "it adapts model.layers.0.mlp.experts.0.down_proj.weight"),
        ({"edit_weights": for_a_wider_base}, r"of the shape \[192, 192\], and this model's is \[192, 96\]"),
        ({"edit_weights": poison}, "not finite"),
        ({"edit_weights": in_eight_bits}, "has the type F8_E4M3"),
        ({"alpha_pattern": {"*.q_proj": 4}}, "alpha_pattern: .* is not a regular expression"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(api, tiny_model, root, options, cause):
    path = write_adapter(root / "offered" / "faulty", tiny_model, **options)
    try:
        with pytest.raises(openai.BadRequestError, match=cause):
            answer(api, "faulty")
        assert load(api, "faulty", path).status_code == 400
        with pytest.raises(ValueError, match=f"the adapter 'faulty' cannot be served: .*{cause}"):
            ServeSettings(model=str(tiny_model), lora_modules=f"faulty={path}", max_lora_rank=32).pinned()
    finally:
        shutil.rmtree(path)


def test_a_folders_adapter_may_be_added_rewritten_and_removed(api, tiny_model, root):
    path = write_adapter(root / "offered" / "nightly", tiny_model, seed=10)
    before = answer(api, "nightly")
    write_adapter(path, tiny_model, seed=0)
    assert before != answer(api, "nightly") == answer(api, "sql")
    shutil.rmtree(path)
    with pytest.raises(openai.NotFoundError):
        answer(api, "nightly")


def test_files_that_change_after_loading_are_never_served_under_the_old_digest(api, tiny_model, tmp_path):
    assert load(api, "changed", write_adapter(tmp_path, tiny_model, seed=11)).ok
    write_adapter(tmp_path, tiny_model, seed=12)
    with pytest.raises(openai.BadRequestError, match="its files have changed since it was loaded"):
        answer(api, "changed")
    assert unload(api, "changed").ok


def test_others_are_served_while_the_engine_reads_an_adapter(api, tiny_model, tmp_path, monkeypatch):
    expected, reading, done = answer(api, "sql"), threading.Event(), threading.Event()
    read_factors = adapter_store.read_factors

    def slowly(*arguments):
        reading.set()
        assert done.wait(60)
        return read_factors(*arguments)

    assert load(api, "slow", write_adapter(tmp_path, tiny_model, seed=13)).ok
    monkeypatch.setattr(adapter_store, "read_factors", slowly)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(answer, api, "slow")
        assert reading.wait(60) and answer(api, "sql") == expected
        assert unload(api, "slow").ok  # a request that has begun keeps its adapter
        done.set()
        assert len(slow.result()) == 4


@pytest.mark.parametrize("kind", [buckets.S3, buckets.Gcs])
def test_a_bucket_prefix(api, tiny_model, root, tmp_path, monkeypatch, kind):
    with buckets.serving_store(kind, tmp_path, monkeypatch) as store:
        store.upload(root / "fixed", "my model/wanted")
        store.upload(root / "other", "my model/unused")
        store.upload(root / "other", "outside")
        with serving(tiny_model, lora_folder=f"{store.address}/") as own:
            assert [each.id for each in own.client.models.list()] == ["base", "unused", "wanted"]
            assert answer(own, "wanted") == answer(api, "sql")
            with pytest.raises(openai.NotFoundError):
                answer(own, "../outside")
        assert set(store.downloads) == {"wanted/adapter_config.json", "wanted/adapter_model.safetensors"}
