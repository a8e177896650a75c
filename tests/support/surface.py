"""Lists what programs can depend on. `tests/reference/public-surface.json` is this list at the last release."""

import inspect
import pkgutil
from contextlib import contextmanager
from unittest.mock import AsyncMock, Mock, patch

import typer
from prometheus_client.parser import text_string_to_metric_families
from ray import serve

from deployments import app, cli
from deployments.cluster.serve_client import ServeClient
from deployments.ingress.ingress import Ingress
from deployments.settings.serve import ServeSettings
from tests.support import local_api


def arguments(name):
    """Of the function or class with this name. A constant has none."""
    found = pkgutil.resolve_name(name)
    return list(inspect.signature(found).parameters) if callable(found) else []


def flags():
    commands = typer.main.get_command(cli.app).commands
    return [
        f"{name} {flag}" for name, own in commands.items() for p in own.params for flag in p.opts + p.secondary_opts
    ]


@contextmanager
def without_ray():
    """Lets an `Ingress` start in this process. Its shards are all said to be serving."""
    with (
        patch("deployments.ingress.base.show_logs"),
        patch("deployments.ingress.base.favour_the_event_loop"),
        patch("ray.get_runtime_context"),
        patch("ray.util.get_node_ip_address", lambda: "127.0.0.1"),
        patch.object(ServeClient, "call_shards", AsyncMock(return_value={"shard": "replica"})),
    ):
        yield


async def start_ingress(model, groups=None, **settings):
    ingress = Ingress.__new__(Ingress)
    await ingress.__init__(ServeSettings(model=str(model), **settings), groups or Mock())
    return ingress


async def routes(model):
    with without_ray():
        paths = (await start_ingress(model, enable_debug=True)).__serve_build_asgi_app__().openapi()["paths"]
    return [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]


def metrics(model):
    """Each with its labels, after enough work for the optional ones to appear."""
    with local_api.serving(model, speculative_mode="ngram", spec_draft_length=2) as api:
        for prompt, bias in (([1, 2], {}), ([7] * 20, {7: 100})):
            api.complete(prompt=prompt, max_tokens=30, logit_bias=bias, extra_body={"ignore_eos": True})
        families = text_string_to_metric_families(api.get("/metrics").text)
    return sorted({f"{each.name} {' '.join(sorted(each.labels))}".strip() for one in families for each in one.samples})


def deployment_names(model):
    def note(*given, **options):
        made.append(deployment := real(*given, **options))
        return deployment

    made, real = [], serve.deployment
    with patch.object(serve, "deployment", note):
        app.build({"model": str(model), "other_models": [{"model": str(model), "served_model_name": "second"}]})
    return [each.name for each in made]
