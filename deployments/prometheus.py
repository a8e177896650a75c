"""An engine's metrics as Prometheus text, under MLC-LLM's names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import Metric, generate_latest


@dataclass
class Metrics:
    metrics: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.metrics[name]

    def prometheus_text(self) -> str:
        return LabelledMetrics([({}, self.metrics)]).prometheus_text()


@dataclass
class LabelledMetrics:
    reports: list[tuple[dict[str, str], dict[str, Any]]]  # each with the labels of its source

    def prometheus_text(self) -> str:
        return generate_latest(self).decode()

    def collect(self) -> list[Metric]:
        """Untyped, because the library would add `_total` to the name of a counter."""
        families: dict[str, Metric] = {}
        for source, report in self.reports:
            for key, value in _flattened(report, ""):
                name, _, labels = key.partition("{")
                family = families.setdefault(name, Metric(name, name.replace("_", " "), "unknown"))
                family.add_sample(name, source | dict(re.findall(r"(\w+)=(\w+)", labels)), value)
        return list(families.values())


def _flattened(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}_")
        else:
            yield prefix + key, value
