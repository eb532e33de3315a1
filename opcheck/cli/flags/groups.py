"""Flags that several commands share, declared once as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer


def flag(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each dataclass parameter of the command as that class's fields."""
    own = dict(inspect.signature(command).parameters)
    groups = {
        name: own.pop(name).annotation
        for name, parameter in list(own.items())
        if dataclasses.is_dataclass(parameter.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        built = {
            name: group(**{key: given.pop(key) for key in fields[name]})
            for name, group in groups.items()
        }
        command(**given, **built)

    parameters = [*own.values(), *(field for each in fields.values() for field in each.values())]
    keywords = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]
    expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded
