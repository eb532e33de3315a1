"""The sizes and the types that matter to a model, from one run of a module or from a file."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opcheck.exporter.private import base_of
from opcheck.fx import tensors
from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.file import OnnxFile

_BOUNDING = {
    *("lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"),
    *("clamp", "clip", "clamp_min", "clamp_max", "min", "max", "minimum", "maximum"),
    *("remainder", "fmod", "mod", "floor_divide", "floordiv"),
}
_CUTTING = {"getitem", "setitem", "slice", "narrow", "split", "unfold", "triu", "tril"}
_JOINING = {"cat", "concat", "concatenate"}
_BOUNDING_NODES = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max", "Clip", "Mod"}
_CUTTING_NODES = {"Slice", "Trilu"}
_LARGEST_SIZE = 2**24
_MOST_AXES = 4


@dataclass(frozen=True)
class Resize:
    """One axis of an interpolation, on the example."""

    axis: int
    before: int
    after: int
    factor: float | None
    """None where the size was given instead."""
    offset: float | None
    """Where in an element it looks for the nearest one. None if it blends."""


@dataclass
class Habits:
    bounds: set[int] = field(default_factory=set)
    """The integers that it compares, clamps or divides a size or a position by."""
    cuts: set[int] = field(default_factory=set)
    """The integers that it slices by."""
    joined: set[tuple[int, int]] = field(default_factory=set)
    """The inputs that it adds to, as new tokens to the past, each with the axis."""
    halves: set[str] = field(default_factory=set)
    """The functions that give 16-bit floats."""
    quantizes: bool = False
    resizes: list[Resize] = field(default_factory=list)


def habits_of(model: torch.nn.Module, args: Any, kwargs: Any) -> Habits:
    watching = _InputWatch(tensors.leaves((args, kwargs)))
    with watching:
        model(*args, **kwargs)
    return watching.habits


def habits_of_file(file: OnnxFile, positions: Mapping[str, int]) -> Habits:
    """``positions`` are those of its inputs among the reference's."""
    habits = Habits()
    for node in (inner for outer in file.nodes for inner in op_kinds.nested(outer.raw)):
        if node.op_type in _BOUNDING_NODES | _CUTTING_NODES:
            found = habits.bounds if node.op_type in _BOUNDING_NODES else habits.cuts
            for tensor in map(_constant, filter(None, node.inputs)):
                if tensor is not None and tensor.dtype.is_integer() and tensor.size <= _MOST_AXES:
                    found.update(_integers(tensor.numpy().reshape(-1).tolist()))
        elif node.op_type == "Concat" and (value := node.inputs[0]) and value.name in positions:
            axis = node.attributes.get_int("axis", 0) % len(value.shape or [0])
            habits.joined.add((positions[str(value.name)], axis))
        windows = (node.attributes[name].value for name in node.attributes if "window" in name)
        habits.bounds.update(_integers(list(windows)))
    return habits


def _constant(value: ir.Value) -> ir.TensorProtocol | None:
    while (maker := value.producer()) and maker.op_type in op_kinds.RESHAPES | {"Cast", "CastLike"}:
        value = maker.inputs[0] or ir.Value()
    return ir.convenience.get_const_tensor(value)


class _InputWatch(TorchFunctionMode):
    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.habits = Habits()
        self._inputs = [(at, each) for at, each in enumerate(inputs) if isinstance(each, Tensor)]
        self._longest = max((size for _, each in self._inputs for size in each.shape), default=0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if torch.compiler.is_compiling():  # torch.cond traces its branches, and this with them.
            return result
        name, habits = getattr(func, "__name__", "").split(".")[0].strip("_"), self.habits
        others = [*args[1:], *kwargs.values()]
        if name in _BOUNDING and args and self._holds_positions(args[0]):
            habits.bounds.update(_integers(others))
        elif name in _CUTTING:
            habits.cuts.update(_integers(others))
        elif name in _JOINING and args and len(args[0]) > 1:
            self._note_joined(args[0], next(iter(others), 0))
        elif name == "interpolate" or "upsample" in name:
            habits.resizes += _resizes(name, args, kwargs, result)
        if isinstance(result, Tensor) and result.dtype in tensors.HALVES:
            habits.halves.add(name)
        habits.quantizes |= "quantize" in name
        return result

    def _holds_positions(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.is_complex() or not value.numel():
            return False
        is_whole = not value.is_floating_point() or bool((value == value.round()).all())
        return is_whole and float(value.detach().double().abs().max()) <= 2 * self._longest

    def _note_joined(self, parts: Any, axis: Any) -> None:
        for at, given in self._inputs:
            if isinstance(axis, int) and given.ndim and _is_view(parts[0], given):
                self.habits.joined.add((at, axis % given.ndim))


def _resizes(name: str, args: Any, kwargs: Any, result: Tensor) -> Iterator[Resize]:
    given = [each for each in tensors.leaves(args[1:]) if isinstance(each, float)]
    factors = [each and float(each) for each in given or tensors.leaves(kwargs.get("scale_factor"))]
    mode = kwargs.get("mode", name)
    offset = (0.5 if "exact" in mode else 0.0) if "nearest" in mode else None
    for axis, factor in zip(range(2, result.ndim), itertools.cycle(factors)):
        yield Resize(axis, args[0].shape[axis], result.shape[axis], factor, offset)


def _is_view(part: Tensor, given: Tensor) -> bool:
    return part is given or (base_of(part) is given and part.ndim == given.ndim)


def _integers(values: Any) -> set[int]:
    found = set()
    for leaf in tensors.leaves(values):
        for value in (leaf.start, leaf.stop) if isinstance(leaf, slice) else [leaf]:
            is_scalar = isinstance(value, Tensor) and value.numel() == 1
            number = value.item() if is_scalar else value
            if isinstance(number, int | float) and abs(number) < _LARGEST_SIZE and number % 1 == 0:
                found.add(abs(int(number)))
    return found
