"""Launch lines as they are written for `vllm serve`."""

import pytest

from deployments.cli.serve_command import GROUPS
from deployments.settings.serve import ServeSettings
from deployments.settings.vllm.options import OPTIONS
from deployments.settings.vllm.table import ALIASES, NOT_NEEDED, REFUSED, SHORT_FLAGS


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-tp 2 -pp=3 -dp 4", {"tensor_parallel_shards": 2, "pipeline_parallel_stages": 3, "replicas": "4"}),
        ("--tensor_parallel_size=2 --max_num_seqs 8", {"tensor_parallel_shards": 2, "max_num_sequence": 8}),
        ("--tensor-parallel 4", {"tensor_parallel_shards": 4}),
        ("--tensor_parallel_shards 2 -tp 2", {"tensor_parallel_shards": 2}),
        ("-tp 2 --tensor-parallel-size 4", {"tensor_parallel_shards": 4}),
        ("--max-model-len 32k", {"max_single_sequence_length": 32_000}),
        ("--max-model-len 32K", {"max_single_sequence_length": 32_768}),
        ("--max-model-len=25.6k", {"max_single_sequence_length": 25_600}),
        ("--max-model-len -1", {}),
        ("--max-model-len auto --dtype auto --quantization None", {}),
        ("--max-num-batched-tokens 1K", {"prefill_chunk_size": 1024}),
        ("--dtype half -q q4", {"dtype": "float16", "quantization": "q4"}),
        ("--enable-prefix-caching", {"prefix_cache_mode": "radix"}),
        ("--no-enable-prefix-caching", {"prefix_cache_mode": "disable"}),
        ("--disable-prefix-caching", {"prefix_cache_mode": "disable"}),
        ("--enable-prefix-caching=False", {"prefix_cache_mode": "disable"}),
        ("--enforce-eager", {"cuda_graphs": False}),
        ("--served-model-name a b c", {"served_model_name": "a", "model_aliases": ["b", "c"]}),
        ("--served-model-name a --served-model-name b", {"served_model_name": "b"}),
        ("--api-key a b --api-key=c --api-key -d", {"api_key": ["a", "b", "c", "-d"]}),
        ("""--allowed-origins '["https://a.example"]'""", {"allow_origins": ["https://a.example"]}),
        ("-asc 2 --shutdown-timeout 5", {"ingress_replicas": 2, "grace_period_s": 5}),
        (
            "--speculative-config.method ngram --speculative_config.num_speculative_tokens=3",
            {"speculative_mode": "ngram", "spec_draft_length": 3},
        ),
        ("--kv-cache-dtype int8", {"kv_cache_dtype": "int8"}),
        (
            """-sc '{"model": "a/b"}' --spec-tokens 4""",
            {"speculative_mode": "small_draft", "additional_models": ["a/b"], "spec_draft_length": 4},
        ),
    ],
)
def test_aliases_become_settings_without_a_word(launch, flags, expected):
    started = launch(f"m {flags}")
    assert (started.given, started.lines) == ({"model": "m"} | expected, [])


@pytest.mark.parametrize(
    "line",
    [
        "--api-key k --served-model-name a ./m.1",
        "--api-key k ./m.1 --served-model-name a",
        "--trust-remote-code ./m.1 --api-key k --served-model-name a",
        "--served-model-name a --api-key k --model ./m.1",
        "--model=./m.1 --served-model-name a --api-key k",
        "--api-key k --served-model-name a -- ./m.1",
    ],
)
def test_the_model_may_stand_anywhere(launch, line):
    assert launch(line).given == {"model": "./m.1", "api_key": ["k"], "served_model_name": "a"}


def test_a_recipes_line_starts_with_one_note_for_each_reason(launch):
    started = launch(
        """Qwen/Qwen3-8B-AWQ --host 0.0.0.0 --port 8001 --trust-remote-code --tensor-parallel-size 2 -O3
        --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 --gpu-memory-utilization 0.90
        --max-num-seqs 512 --max-num-batched-tokens 16384 --disable-log-requests --kv-cache-dtype auto
        -cc.pass_config.fuse_rope_kvcache=True --cudagraph-capture-sizes 1 2 4 --quantization awq_marlin
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""
    )
    assert started.address == ("0.0.0.0", 8001)
    sizes = {"tensor_parallel_shards": 2, "max_num_sequence": 256, "prefill_chunk_size": 2048}
    assert (
        started.given == {"model": "Qwen/Qwen3-8B-AWQ", "gpu_memory_utilization": 0.9, "kv_cache_dtype": "auto"} | sizes
    )
    assert [line.split(": ")[:2] for line in started.lines] == [
        ["note", flags]
        for flags in (
            "--trust-remote-code",
            "--optimization-level, --compilation-config, --cudagraph-capture-sizes",
            "--enable-auto-tool-choice, --tool-call-parser, --reasoning-parser",
            "--max-num-seqs",
            "--max-num-batched-tokens",
            "--disable-log-requests",
            "--quantization",
            "--speculative-config",
        )
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-cache-dtype fp8", "--kv-cache-dtype: use int8 on a CPU, or leave it out"),
        ("--hf-token secret", "--hf-token: set HF_TOKEN"),
        ("--hf-token", "--hf-token: set HF_TOKEN"),
        (
            "--lora-target-modules a b --enable-tower-connector-lora",
            "--lora-target-modules, --enable-tower-connector-lora: ",
        ),
        ("--hf-overrides.rope_parameters.factor 4", "--hf-overrides: make the change in config.json"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace is not supported"),
        ("--quantization bitsandbytes", "--quantization: use one of q0f32"),
        ("--dtype int8", "--dtype: must be auto, bfloat16"),
        ("--max-model-len 1.5K", "--max-model-len: must be a whole number"),
        ("--max-model-len", "--max-model-len needs a value"),
        ("--max-model-len --enforce-eager", "--max-model-len needs a value"),
        ("--max-modle-len=secret", "--max-modle-len: no such flag; did you mean --max-model-len?"),
        ("-xy secret", "-xy: no such flag"),
        ("-tp 2 --tensor-parallel-shards 4", "--tensor-parallel-size, --tensor-parallel-shards: both set"),
        ("--speculative-config {method:ngram}", "--speculative-config: must be a JSON object"),
        ("--enable-prefix-caching false", "a word too many after --enable-prefix-caching"),
        ("--enforce-eager=maybe", "--enforce-eager must be true or false"),
        ("--metrics-key a secret", "a word too many after --metrics-key"),
        ("--model other", "name MODEL once"),
        ("--port.number 1", "no dotted keys"),
        ("--config a.yaml --config b.yaml", "--config takes one file, once"),
        ("--config ''", "--config takes one file, once"),
        ("--config absent.yaml", "cannot read absent.yaml"),
    ],
)
def test_refusals_name_the_flag_and_repeat_no_value(launch, flags, message):
    refused = launch(f"m {flags}")
    assert (refused.given, refused.result.exit_code, len(refused.lines)) == (None, 1, 1)
    assert message in refused.lines[0] and "secret" not in refused.lines[0]


def test_every_option_of_the_table_has_its_fate(launch):
    def flags(entries):
        names = [entry.replace("+", "=").partition("=")[0] for entry in entries.split()]
        return [(f"--{name.replace('_', '-')}", "" if OPTIONS[name].arity == "switch" else "7") for name in names]

    def check(table):
        outcome = launch("m " + " ".join(" ".join(each) for entries in table.values() for each in flags(entries)))
        for text, entries in table.items():
            named = [line.replace(":", ",").replace(" ", ",").split(",") for line in outcome.lines if text in line]
            assert {flag for flag, _ in flags(entries)} <= {word for words in named for word in words}
        return outcome.given

    assert check(NOT_NEEDED) == {"model": "m"} and check(REFUSED) is None
    assert len(OPTIONS) == len(" ".join([*ALIASES, *NOT_NEEDED.values(), *REFUSED.values()]).split())
    assert set(SHORT_FLAGS.values()) <= set(OPTIONS)


def test_no_option_hides_a_setting():
    shared = OPTIONS.keys() & ServeSettings.model_fields.keys()
    assert shared == {"served_model_name", "api_key", "dtype", "quantization", "kv_cache_dtype", "lora_modules"}


CONFIG = """\
# a comment
model: a/b
port: 8001
served-model-name: [1.10, other]
api-key: 0123
tensor_parallel_size: 4
max-model-len: 8K
kv-cache-dtype: fp8
no-enable-prefix-caching: true
enable-sleep-mode: false
enforce-eager: yes
revision:
speculative-config:
  method: ngram
speculative-config.num_speculative_tokens: 2
other-models:
  - {model: c/d, replicas: 2}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_line_wins_over_its_config_file(launch, tmp_path, encoding):
    (path := tmp_path / "a.yaml").write_text(CONFIG, encoding, newline="\r\n")
    assert f"{path}: --kv-cache-dtype: use int8" in launch(f"--config {path}").lines[0]
    started = launch(f"--tensor-parallel-shards 2 --config {path} --kv-cache-dtype auto")
    assert started.address == ("127.0.0.1", 8001)
    assert started.given == {
        "model": "a/b",
        "served_model_name": "1.10",
        "model_aliases": ["other"],
        "api_key": ["0123"],
        "tensor_parallel_shards": 2,
        "max_single_sequence_length": 8192,
        "kv_cache_dtype": "auto",
        "prefix_cache_mode": "disable",
        "cuda_graphs": False,
        "speculative_mode": "ngram",
        "spec_draft_length": 2,
        "other_models": [{"model": "c/d", "replicas": "2"}],
    }
    given = launch(f"m --config={path} --kv-cache-dtype auto --max-model-len auto --served-model-name x").given
    assert given["model"] == "m" and not given.keys() & {"max_single_sequence_length", "model_aliases"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api-key:", "api-key is empty"),
        ("api_key: []", "api_key is empty"),
        ("- port", "must hold lines of `name: value`"),
        ("port: 1\napi-key: secret: [", "line 2"),
        ("revision: [a, b]", "--revision takes one value"),
        ("enforce-eager: maybe", "--enforce-eager: must be true or false"),
        ("no-enforce-eager: maybe", "no-enforce-eager must be true or false"),
        ("config: other.yaml", "--config: no such flag"),
    ],
)
def test_a_bad_config_file_is_refused(launch, tmp_path, text, message):
    (path := tmp_path / "a.yaml").write_text(text)
    (line,) = launch(f"m --config {path}").lines
    assert message in line and "secret" not in line


def test_help_is_short_and_the_long_one_has_every_described_flag(launch):
    short, long = launch("-h").lines, launch("m --kv-cache-dtype fp8 --help=all").lines
    assert len(short) <= 60 and {"Model:", "Hardware:", "Access:"} <= set(short)
    described = {name for name, field in ServeSettings.model_fields.items() if field.description} - {"model"}
    assert {f"--{name.replace('_', '-')}" for name in described} <= set(" ".join(long).split())
    assert {name for group in GROUPS.values() for name in " ".join(group).split()} <= described | {"host", "port"}
