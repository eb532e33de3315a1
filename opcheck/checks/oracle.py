"""The original model, run without leaving a trace on it."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.utils import _pytree as pytree

from opcheck.exporter.kernel_cache import forget_recurrent_kernels
from opcheck.exporter.steps import Arguments, split_arguments
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.isolation.borrowing import Convert, borrowed
from opcheck.judge import float64
from opcheck.support.errors import InputError


class Reference:
    """Takes the leaves of the arguments, and gives the outputs that the ONNX model should."""

    def __init__(self, model: Any, arguments: Arguments, decomposed: Program) -> None:
        self.model = model
        self.example, self._structure = pytree.tree_flatten(arguments)
        self._keywords = list(arguments[1])
        self._decomposed = decomposed
        self.why_no_module = "the module is not kept"

    @property
    def is_module(self) -> bool:
        """A saved program does not keep its module, and so is its own reference."""
        return isinstance(self.model, torch.nn.Module)

    def give_up_module(self, why: str) -> None:
        if self.is_module:
            self.model, self.why_no_module = self._decomposed.exported, why

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if not self.is_module:
            return self._program.run(_copies(inputs, torch.Tensor.cpu))
        return self._run_module(inputs, torch.Tensor.cpu)

    def run_real(self, inputs: Sequence[Any]) -> list[Any]:
        """For the user's own inputs, which are safe on a GPU if the model runs only there."""
        try:
            return self.run(inputs)
        except Exception:
            if not self.is_module or all(t.is_cpu for t in tensors.tensors_in(inputs)):
                raise
            return self._run_module(inputs, lambda tensor: tensor)

    def run_in_double(self, inputs: Sequence[Any]) -> list[Any]:
        if not self.is_module:
            return self._program.run(inputs, float64.evaluate_in_double)
        return self._run_module(inputs, lambda t: tensors.cast(t.cpu(), float64.TO_DOUBLE))

    def arguments(self, inputs: Sequence[Any]) -> Arguments:
        arguments: Arguments = pytree.tree_unflatten(inputs, self._structure)
        return arguments

    def leaves_of(self, input_set: Any) -> list[Any]:
        """One of the user's input sets: like ``args``, or a dict of keywords."""
        listed = isinstance(input_set, tuple | list)
        args, kwargs = split_arguments(input_set if listed else (input_set,))
        ordered = {key: kwargs[key] for key in (*self._keywords, *kwargs) if key in kwargs}
        leaves, structure = pytree.tree_flatten((args, ordered))
        if structure != self._structure:
            example = self.arguments(self.example)
            raise InputError(
                f"it has {len(args)} positional arguments and the keywords {list(kwargs)}, where"
                f" the example has {len(example[0])} and {self._keywords}, or it nests differently"
            )
        return leaves

    @cached_property
    def _program(self) -> Program:
        given = self.model is self._decomposed.exported
        return self._decomposed if given else Program(self.model)

    def _run_module(self, inputs: Sequence[Any], convert: Convert) -> list[Any]:
        args, kwargs = self.arguments(_copies(inputs, convert))
        written = self._decomposed.exported.graph_signature.parameters_to_mutate
        forget_recurrent_kernels()
        with borrowed(self.model, convert, copy_parameters=bool(written)), _no_fast_path():
            returned = tensors.leaves(self.model(*args, **kwargs))
        return self._decomposed.onnx_outputs(returned)


def try_module(model: torch.nn.Module, arguments: Arguments) -> None:
    """Raises whatever the module raises on these arguments."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), arguments)
    with borrowed(model, lambda tensor: tensor, copy_parameters=True):
        model(*args, **kwargs)


def _copies(inputs: Sequence[Any], convert: Convert) -> list[Any]:
    return [convert(v.detach()).clone() if isinstance(v, torch.Tensor) else v for v in inputs]


@contextlib.contextmanager
def _no_fast_path() -> Iterator[None]:
    """Without gradients, torch's transformer takes a path that zeroes the padded positions."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
