"""A command that takes every setting, and `vllm serve`'s flags too. Its help is short, and in groups."""

from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from deployments.cli.errors import plain_errors
from deployments.cli.launch_line import OwnFlags, rewrite

# For each group, the flags that --help shows, and those that only --help=all does.
GROUPS = {
    "Model": (
        "revision quantization served_model_name",
        "model_aliases model_lib chat_template other_models embedding_model cache_dir",
    ),
    "Hardware": (
        "device tensor_parallel_shards pipeline_parallel_stages replicas",
        """accelerator_type cpus_per_shard cpu_kind tensor_cores cuda_graphs target_ongoing_requests autoscaling_config
        ingress_replicas""",
    ),
    "Memory and speed": (
        "max_single_sequence_length max_num_sequence gpu_memory_utilization speculative_mode",
        """mode max_total_sequence_length kv_cache_dtype prefill_chunk_size prefix_cache_mode additional_models
        spec_draft_length overrides""",
    ),
    "LoRA adapters": ("lora_modules", "lora_folder allow_runtime_lora_updating enable_lora max_loras max_lora_rank"),
    "Access": (
        "host port api_key keys_file",
        """metrics_key split_special_tokens allow_origins allow_methods allow_headers allow_credentials
        max_queued_requests engine_wait_s grace_period_s allow_weight_updates""",
    ),
    "Images": (
        "",
        "max_image_bytes max_held_image_bytes max_image_pixels image_fetch_timeout_s allowed_image_networks",
    ),
    "Tracing": ("", "enable_tracing otlp_traces_endpoint enable_debug"),
}
VLLM_HELP = "The flags of `vllm serve` work too, such as -tp, --max-model-len and --config FILE.yaml."


class ServeCommand(TyperCommand):
    """typer keeps its types for contexts and formatters private, hence `Any`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if asked := [word for word in args if word == "-h" or word.partition("=")[0] == "--help"]:
            ctx.meta["shows_every_flag"] = "=" in asked[0]
            return super().parse_args(ctx, ["--help"])
        with plain_errors():
            args, notes = rewrite(args, self._own_flags())
        for note in notes:
            typer.echo(f"note: {note}", err=True)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        shows_all = ctx.meta.get("shows_every_flag")
        records = {each.name: record for each in self.params if (record := each.get_help_record(ctx))}
        sections = {"Arguments": [records.pop("model")]}
        for title, (common, further) in GROUPS.items():
            names = f"{common} {further if shows_all else ''}".split()
            sections[title] = [records.pop(name) for name in names if name in records]
        sections["Other"] = list(records.values()) if shows_all else []
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
        formatter.write_paragraph()
        formatter.write_text(VLLM_HELP if shows_all else f"--help=all shows every flag. {VLLM_HELP}")

    def _own_flags(self) -> OwnFlags:
        options = [each for each in self.params if isinstance(each, TyperOption)]
        return {str(o.name): "switch" if o.is_flag else "repeated" if o.multiple else "one" for o in options}
