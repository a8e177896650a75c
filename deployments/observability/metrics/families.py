"""The application's stats as Prometheus metrics."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from deployments.observability.metrics.monitor import ModelStats
from deployments.observability.metrics.prometheus import report_families
from deployments.observability.metrics.totals import BOUNDS

PREFIX = "shardserve_"
BUCKET_LABELS = [*map(floatToGoString, BOUNDS), "+Inf"]
HISTOGRAMS = {
    "time_to_first_token_seconds": ("first_token", "From a request's arrival to its first token."),
    "time_between_tokens_seconds": ("between_tokens", "From one token of a choice to the next."),
    "queue_time_seconds": ("queue", "From the end of tokenizing to the request's first step."),
    "request_duration_seconds": ("duration", "From a finished request's arrival to its last token."),
}
COUNTERS = {
    "prompt_tokens": "Tokens of prompts, as in the usage.",
    "completion_tokens": "Tokens generated, as in the usage.",
    "cached_tokens": "Tokens of prompts that came from the prefix cache.",
    "preemptions": "Times that a sequence gave up its KV pages.",
    "interruptions": "Times that an engine died under a prompt.",
    "resumes": "Times that a prompt went on after its engine had died.",
    "draft_tokens": "Tokens that speculation proposed.",
    "accepted_tokens": "Tokens that speculation proposed and the model accepted.",
}
TENANT_COUNTERS = ("prompt_tokens", "completion_tokens", "cached_tokens")
REFUSAL_CAUSES = ("queue_full", "rate_limited", "invalid", "unavailable", "fault")
LABELLED_COUNTERS = {
    "requests": ("outcome", ("finished", "cancelled", "failed"), "Requests that were accepted and have ended."),
    "refusals": ("cause", REFUSAL_CAUSES, "Requests that were not accepted."),
}
LEVELS = {
    "waiting": "Requests that no engine is computing: new, preempted or interrupted.",
    "running": "Requests that an engine is computing, from their first step.",
}


def application_families(models: dict[str, ModelStats]) -> Iterator[Metric]:
    for name, (attribute, description) in HISTOGRAMS.items():
        histogram = HistogramMetricFamily(PREFIX + name, description, labels=["model"])
        for model, stats in models.items():
            times = getattr(stats.totals, attribute)
            histogram.add_metric([model], list(zip(BUCKET_LABELS, accumulate(times.counts), strict=True)), times.sum)
        yield histogram
    counts = {model: own.totals.counts for model, own in models.items()}
    for name, (label, values, description) in LABELLED_COUNTERS.items():
        samples = {(model, value): own[value] for model, own in counts.items() for value in values}
        yield _filled(CounterMetricFamily(PREFIX + name, description, labels=["model", label]), samples)
    for name, description in COUNTERS.items():
        counter = CounterMetricFamily(PREFIX + name, description, labels=["model"])
        yield _filled(counter, {(model,): own[name] for model, own in counts.items()})
    for state, description in LEVELS.items():
        yield _gauge(f"{state}_requests", description, {(model,): own.levels[state] for model, own in models.items()})
    hits = {(model,): own["cached_tokens"] / max(1, own["prompt_tokens"]) for model, own in counts.items()}
    yield _gauge("prefix_hit_ratio", "The share of all prompt tokens so far that came from the prefix cache.", hits)
    ready = {(model,): own.ready_replicas for model, own in models.items()}
    yield _gauge("ready_replicas", "Groups with every shard serving.", ready)
    yield from _engine_gauges(models)
    yield from _tenant_counters(models)


def engine_families(models: dict[str, ModelStats]) -> list[Metric]:
    """Each engine's report, plus three request counts. The model and replica are labelled only if there are several."""
    reports = []
    for model, stats in models.items():
        labels = {"model": model} if len(models) > 1 else {}
        engines, counts = stats.engines, stats.totals.counts
        reports += [(labels | ({"replica": name} if len(engines) > 1 else {}), engines[name]) for name in engines]
        requests = {"held": stats.levels["held"], "refused": counts["turned_away"]}
        requests["interrupted"] = counts["interruptions"]
        reports.append((labels, {f"{kind}_requests": count for kind, count in requests.items()}))
    return report_families(reports)


def _tenant_counters(models: dict[str, ModelStats]) -> Iterator[Metric]:
    counts = {model: own.totals.by_tenant for model, own in models.items()}
    if not (seen := sorted({(model, key.partition("/")[0]) for model, own in counts.items() for key in own})):
        return
    for name, (label, values, description) in LABELLED_COUNTERS.items():
        family = CounterMetricFamily(f"{PREFIX}tenant_{name}", description, labels=["model", "tenant", label])
        keys = [(model, tenant, value) for model, tenant in seen for value in values]
        yield _filled(family, {key: counts[key[0]]["/".join(key[1:])] for key in keys})
    for name in TENANT_COUNTERS:
        family = CounterMetricFamily(f"{PREFIX}tenant_{name}", COUNTERS[name], labels=["model", "tenant"])
        yield _filled(family, {(model, tenant): counts[model][f"{tenant}/{name}"] for model, tenant in seen})


def _engine_gauges(models: dict[str, ModelStats]) -> Iterator[Metric]:
    engines = {(model, name): report for model, own in models.items() for name, report in own.engines.items()}
    for state, description in (("running", "that have KV pages"), ("waiting", "that wait for room, or were preempted")):
        sequences = {key: report[f"{state}_sequences"] for key, report in engines.items()}
        yield _gauge(f"{state}_sequences", f"An engine's sequences {description}.", sequences)
    use = {key: each["kv_pages_in_use"] / each["kv_pages"] for key, each in engines.items() if "kv_pages" in each}
    yield _gauge("kv_usage_ratio", "The share of an engine's KV pages that running sequences hold.", use)
    pools = {
        (*key, pool): report[name] / report[pool]
        for key, report in engines.items()
        for name in report
        if (pool := name.removesuffix("_in_use")) != name
    }
    yield _gauge("pool_usage_ratio", "The same for each pool: KV pages, and any window pages and states.", pools)


def _gauge(name: str, description: str, values: Mapping[Any, float]) -> Metric:
    """The keys are `(model,)`, `(model, replica)` or `(model, replica, pool)`."""
    return _filled(GaugeMetricFamily(PREFIX + name, description, labels=["model", "replica", "pool"]), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
