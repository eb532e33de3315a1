"""What is to be checked."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from opcheck.exporter.declared_dims import DeclaredDim, declared_dims
from opcheck.exporter.steps import Arguments, Exporter, split_arguments
from opcheck.fx import tensors


@dataclass(frozen=True)
class Subject:
    """A model with its example inputs, and the way in which it is exported."""

    model: Any
    """A module, or an exported program where there is none."""
    args: Any
    exporter: Exporter

    @property
    def is_module(self) -> bool:
        return isinstance(self.model, torch.nn.Module)

    @cached_property
    def has_data(self) -> bool:
        """Whether it is a module with real weights and real inputs."""
        if not self.is_module:
            return False
        attributes = [list(vars(each).values()) for each in self.model.modules()]
        return tensors.has_data([attributes, self.arguments])

    @cached_property
    def arguments(self) -> Arguments | None:
        """None for a program that has kept no example."""
        if self.is_module:
            return self.exporter.arguments(self.model, self.args)[0]
        given = split_arguments(self.args, self.exporter.settings.get("kwargs"))
        return given if any(given) else self.model.example_inputs

    @cached_property
    def declared_dims(self) -> dict[tuple[int, int | None], DeclaredDim]:
        if not self.is_module:
            return {}
        return declared_dims(self.model, *self.exporter.arguments(self.model, self.args))
