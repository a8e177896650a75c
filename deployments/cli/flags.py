"""Makes a command's flags from the fields of `ServeSettings`."""

import inspect
from collections.abc import Callable
from typing import get_origin

import typer

from deployments.settings.serve import ServeSettings, is_list

Command = Callable[..., None]


def takes_settings(*names: str) -> Callable[[Command], Command]:
    """Replaces a command's `**settings` with a parameter for each name. A flag that is not given arrives as None."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *map(_parameter, names)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    """A field without a description is left out of the help."""
    field = ServeSettings.model_fields[name]
    if field.is_required():
        flag = typer.Argument(help=field.description)
    else:
        default = field.get_default(call_default_factory=True)
        shown = default not in (None, [], (), {}) and (", ".join(default) if is_list(field) else str(default))
        flag = typer.Option(None, help=field.description, show_default=shown, hidden=not field.description)
    as_text = get_origin(field.annotation) is dict  # given as JSON
    kind = list[str] if is_list(field) else str if as_text else field.annotation
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=flag)
