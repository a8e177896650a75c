"""OpenTelemetry's standard variables, which are the SDK's only settings. This file does not import the SDK."""

import os
from collections.abc import Mapping

from deployments.settings.api import ApiSettings

PROTOCOLS = ("grpc", "http/protobuf")


def otlp_variables(settings: ApiSettings) -> dict[str, str]:
    """This process's variables, for an ingress that may not share them. Empty if no endpoint is set."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("OTEL_") and value}
    if settings.otlp_traces_endpoint:
        variables["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = settings.otlp_traces_endpoint
    if not (endpoint := _option(variables, "ENDPOINT")):
        return {}
    if (chosen := protocol(variables)) not in PROTOCOLS:
        raise ValueError(f"the OTLP protocol must be {' or '.join(PROTOCOLS)}, not {chosen!r}")
    if chosen != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise ValueError(f"with {chosen}, the OTLP endpoint must begin with http:// or https://")
    return variables


def protocol(variables: Mapping[str, str]) -> str:
    return _option(variables, "PROTOCOL") or "grpc"  # the default of vLLM, and of Python's SDK


def _option(variables: Mapping[str, str], name: str) -> str | None:
    return variables.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or variables.get(f"OTEL_EXPORTER_OTLP_{name}")
