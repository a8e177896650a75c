"""Turns `build`'s arguments into settings. They may have Ray Serve LLM's `llm_configs`, and vLLM's options."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from deployments.settings.api import KEY_VARIABLE, VLLM_KEY_VARIABLE
from deployments.settings.serve import APPLICATION_WIDE, ServeSettings
from deployments.settings.vllm.translation import Translation
from deployments.settings.vllm.values import Outcome, Reader, renamed
from deployments.settings.yaml_files import read_yaml

logger = logging.getLogger(__name__)

Section = Mapping[str, "Reader | Section"]

AUTO_REPLICAS = {"min_replicas": 1, "max_replicas": 100}  # what Serve means by `num_replicas: auto`


def own_settings(args: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that stand beside `llm_configs` apply to every model that does not set them."""
    rest = dict(args)
    shared = Translation(ServeSettings.model_fields)
    configs = rest.pop("llm_configs", None)
    _take(shared, _INGRESS, {name: rest.pop(name) for name in _INGRESS if name in rest}, "")
    shared.take(rest)
    models = [] if configs is None else _models(configs, shared)
    for note in shared.finish():
        logger.warning("note: %s", note)
    if not models:
        return shared.settings
    if named := shared.settings.keys() & {"model", "other_models", "served_model_name", "model_aliases"}:
        raise ValueError(f"llm_configs names the models, so leave out {min(named)}")
    first, *others = models
    # Entries of `other_models` inherit from the first model, and those of `llm_configs` must not.
    reset = dict.fromkeys(first)
    common = {name: value for name, value in shared.settings.items() if name not in APPLICATION_WIDE}
    return shared.settings | first | {"other_models": [reset | common | own for own in others]}


def _models(configs: Any, shared: Translation) -> list[dict[str, Any]]:
    if isinstance(configs, str):  # from a command line
        with suppress(ValueError):
            configs = json.loads(configs) if configs.lstrip().startswith("[") else [configs]
    if not isinstance(configs, list | tuple) or not configs:
        raise ValueError("llm_configs must be a list of one or more configs, or of their YAML files")
    models = []
    for number, given in enumerate(configs):
        where, own = f"llm_configs[{number}]", shared.for_another_model()
        with own.refusing(where):
            config = read_yaml(given) if isinstance(given, str | os.PathLike) else _mapping(given)
            own.take(_mapping(config.pop("engine_kwargs", None) or {}), f"{where}.engine_kwargs.")
            _take(own, _LLM_CONFIG, {"model_loading_config": {}} | config, f"{where}.")
        wide = {name: own.settings.pop(name) for name in APPLICATION_WIDE & own.settings.keys()}
        shared.apply(where, Outcome(wide))
        models.append(own.settings)
    return models


def _take(translation: Translation, section: Section, given: Any, where: str) -> None:
    for name, value in _without_auto(_mapping(given)).items():
        with translation.refusing(where + name):
            if (rule := section.get(name)) is None:
                raise ValueError("not supported")
            if isinstance(rule, Mapping):
                _take(translation, rule, value, f"{where}{name}.")
            else:
                translation.apply(where + name, rule(value))


def _mapping(given: Any) -> dict[str, Any]:
    """Ray's config classes are pydantic's. What is None is unset."""
    fields = given.model_dump(exclude_unset=True) if isinstance(given, BaseModel) else given
    if not isinstance(fields, Mapping):
        raise ValueError("must be a mapping of names to values")
    return {str(name): value for name, value in fields.items() if value is not None}


def _not_needed(reason: str) -> Reader:
    return lambda _: Outcome(note=f"not needed, since {reason}")


def _refused(remedy: str, is_harmless: Callable[[Any], bool] = lambda value: not value) -> Reader:
    def read(value: Any) -> Outcome:
        if not is_harmless(value):
            raise ValueError(remedy)
        return Outcome()

    return read


def _model(given: Any) -> Outcome:
    config = _mapping(given)
    if not (name := config.pop("model_id", None)):
        raise ValueError("needs a model_id")
    if not isinstance(source := config.pop("model_source", name), str):
        mirror = _mapping(source)
        if not (source := mirror.pop("bucket_uri", None)) or any(mirror.values()):
            raise ValueError("model_source may have only a bucket_uri, under which all of the model's files lie")
    if config.pop("tokenizer_source", source) != source:
        raise ValueError("tokenizer_source is not supported; put the tokenizer's files in a copy of the model's folder")
    if config:
        raise ValueError(f"{min(config)} is not supported")
    return Outcome({"model": source, "served_model_name": name})


def _accelerator(given: Any) -> Outcome:
    devices = {"cpu": "cpu", "gpu": "cuda"}
    if (kind := str(_mapping(given).get("kind"))) not in devices:
        raise ValueError("kind must be cpu or gpu")
    return Outcome({"device": devices[kind]})


def _accelerator_type(given: Any) -> Outcome:
    return Outcome({"accelerator_type": "A10G" if given == "A10" else given})  # as Ray Serve LLM does


def _placement(given: Any) -> Outcome:
    config = _mapping(given)
    bundles = [config["bundle_per_worker"]] if "bundle_per_worker" in config else config.get("bundles", [])
    if not isinstance(bundles, list):
        raise ValueError("bundles must be a list")
    amounts = [{name: float(str(amount)) for name, amount in _mapping(each).items()} for each in bundles]
    note = "the strategy is not needed, since shards are kept as close as they fit" if "strategy" in config else ""
    if not amounts:
        return Outcome(note=note)
    bundle = {name: amount for name, amount in amounts[0].items() if amount}
    if any(each != amounts[0] for each in amounts) or bundle.keys() - {"CPU", "GPU"} or bundle.get("GPU", 1) != 1:
        raise ValueError("every shard takes the same CPUs and one whole GPU or none; use accelerator_type for its kind")
    return Outcome({"device": "cuda" if "GPU" in bundle else "cpu", "cpus_per_shard": bundle.get("CPU")}, note)


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """`num_replicas: auto` only gives `autoscaling_config` other defaults."""
    if config.get("num_replicas") == "auto":
        del config["num_replicas"]
        config["autoscaling_config"] = AUTO_REPLICAS | _mapping(config.get("autoscaling_config", {}))
    return config


def _autoscaling(given: Any) -> Outcome:
    options = _mapping(given)
    fewest, most = options.pop("min_replicas", 1), options.pop("max_replicas", 1)
    settings: dict[str, Any] = {"replicas": f"{fewest}-{most}"}
    if (target := options.pop("target_ongoing_requests", None)) is not None:
        settings["target_ongoing_requests"] = max(1, round(float(str(target)), 0))
    return Outcome(settings | {"autoscaling_config": options})


def _queue(given: Any) -> Outcome:
    if str(given) == "-1":
        return Outcome(note="the queue always has a bound, so the default is kept")
    return Outcome({"max_queued_requests": given})


def _runtime_env(given: Any) -> Outcome:
    """Shards take the application's environment, so that is where a model's own has to go."""
    config = _mapping(given)
    variables = _mapping(config.pop("env_vars", {}))
    if VLLM_KEY_VARIABLE in variables:
        raise ValueError(f"move {VLLM_KEY_VARIABLE} to the environment in which `build` runs, or set {KEY_VARIABLE}")
    if needed := [*config, *(name for name in variables if not name.startswith("VLLM_"))]:
        raise ValueError(f"move {', '.join(needed)} to the application's runtime_env, which the shards inherit")
    return Outcome(note="not needed, since vLLM's variables are not read" if variables else "")


_ANY_DEPLOYMENT: Section = {
    "name": _not_needed("the deployments have fixed names"),
    "max_ongoing_requests": _not_needed("max_num_seqs and max_queued_requests bound the requests"),
    "max_queued_requests": _queue,
    "request_router_config": _not_needed("requests are routed by load and by cached prefix"),
    **dict.fromkeys(
        [
            "health_check_period_s",
            "health_check_timeout_s",
            "graceful_shutdown_wait_loop_s",
            "max_constructor_retry_count",
            "logging_config",
        ],
        _not_needed("the application sets this for its deployments"),
    ),
    "graceful_shutdown_timeout_s": renamed("grace_period_s"),
    "user_config": _refused("give it to the deployment Ingress, in the Serve config's `deployments`"),
    "ray_actor_options": {
        **dict.fromkeys(["num_cpus", "memory"], _not_needed("only the shards reserve resources")),
        **dict.fromkeys(
            ["num_gpus", "resources", "accelerator_type"],
            _refused("only the shards reserve resources; use accelerator_type", lambda value: value in (0, "0", {})),
        ),
        "runtime_env": _runtime_env,
    },
}

_DEPLOYMENT: Section = {**_ANY_DEPLOYMENT, "num_replicas": renamed("replicas"), "autoscaling_config": _autoscaling}

_LLM_CONFIG: Section = {
    "model_loading_config": _model,
    "accelerator_type": _accelerator_type,
    "accelerator_config": _accelerator,
    "placement_group_config": _placement,
    "deployment_config": _DEPLOYMENT,
    "runtime_env": _runtime_env,
    "llm_engine": _refused("only vLLM's engine_kwargs are understood", lambda name: name == "vLLM"),
    "log_engine_metrics": _not_needed("metrics are always on"),
    "experimental_configs": {
        "num_ingress_replicas": renamed("ingress_replicas"),
        "stream_batching_interval_ms": _not_needed("each step's tokens are sent at once"),
    },
    "lora_config": {
        "dynamic_lora_loading_path": renamed("lora_folder"),
        "max_num_adapters_per_replica": _not_needed("a replica keeps twice max_loras, and reads any other again"),
        **dict.fromkeys(["download_timeout_s", "max_download_tries"], _not_needed("a download has its own retries")),
    },
    "server_cls": _refused("bind deployments.app.build_service into a deployment of your own"),
    "callback_config": _refused("do that work before the application is deployed"),
}

_INGRESS: Section = {
    "ingress_cls_config": _refused("bind deployments.app.build_service into a deployment of your own"),
    "ingress_deployment_config": {
        **_ANY_DEPLOYMENT,
        "num_replicas": renamed("ingress_replicas"),
        "autoscaling_config": lambda _: Outcome(note="the ingress does not autoscale; ingress_replicas sets its count"),
    },
}
