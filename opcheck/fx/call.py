"""One op call, cut out of its graph."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.fx.node import map_aggregate, map_arg

from opcheck.exporter.private import HigherOrderOperator, OpOverload, OpOverloadPacket
from opcheck.fx import tensors


@dataclass(frozen=True)
class Slot:
    """Stands in the arguments for one of the call's inputs."""

    index: int


@dataclass(frozen=True, eq=False)
class Call:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[Any, ...]
    """Metadata for each slot: a tensor, fake or real, or a scalar, symbolic or not."""
    output: Any
    used: tuple[int, ...] | None
    """Of several outputs, those that the graph reads. None if there is just one."""

    @classmethod
    def of(
        cls, node: torch.fx.Node, subgraphs: Mapping[torch.fx.Node, Any]
    ) -> tuple["Call", list[torch.fx.Node]]:
        """The node's call, and the nodes that fill its slots."""
        sources = [
            source
            for source in node.all_input_nodes
            if source not in subgraphs and source.meta.get("val") is not None
        ]
        stand_ins: dict[torch.fx.Node, Any] = {
            source: Slot(index) for index, source in enumerate(sources)
        }
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda source: stand_ins.get(source, subgraphs.get(source))
        )
        output = node.meta.get("val")
        used = None
        if isinstance(output, tuple | list):
            readers = node.users
            whole = any(reader.target is not operator.getitem for reader in readers)
            read: Any = range(len(output)) if whole or not readers else [r.args[1] for r in readers]
            used = tuple(sorted({index for index in read if output[index] is not None}))
        inputs = tuple(source.meta["val"] for source in sources)
        return cls(node.target, args, dict(kwargs), inputs, output, used), sources

    @cached_property
    def op(self) -> str:
        return op_name(self.target)

    @cached_property
    def family(self) -> str:
        """The op without its overload, such as ``aten.gelu``."""
        return ".".join(self.op.split(".")[:2])

    @cached_property
    def signature(self) -> str:
        """Equal for calls that translate alike and take the same made-up inputs."""
        inputs = [_describe(value) for value in self.inputs]
        outputs = [_describe(value) for value in self.select(self.output)]
        return f"{self.op}{self.args}{self.kwargs}{inputs}{outputs}{self.used}"

    @cached_property
    def dtypes(self) -> frozenset[torch.dtype]:
        values = [*self.inputs, *self.select(self.output)]
        return frozenset(value.dtype for value in values if isinstance(value, torch.Tensor))

    @property
    def is_control_flow(self) -> bool:
        return isinstance(self.target, HigherOrderOperator)

    def bind(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = self.map_arguments(lambda a: values[a.index] if isinstance(a, Slot) else a)
        return bound.args, bound.kwargs

    def named(self, values: Sequence[Any] | None = None) -> dict[str, Any]:
        """Arguments by their name in the op's schema, defaults included. Slots stay by default."""
        args, kwargs = (self.args, self.kwargs) if values is None else self.bind(values)
        schema = getattr(self.target, "_schema", None)
        if schema is None:
            return {**{str(position): arg for position, arg in enumerate(args)}, **kwargs}
        defaults = {argument.name: argument.default_value for argument in schema.arguments}
        return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}

    def select(self, output: Any) -> list[Any]:
        """The outputs that the graph uses."""
        if self.used is None:
            return [] if output is None else [output]
        return [output[index] for index in self.used]

    def map_arguments(self, change: Callable[[Any], Any]) -> "Call":
        args, kwargs = map_aggregate((self.args, self.kwargs), change)
        return replace(self, args=args, kwargs=dict(kwargs))

    def retyped(self, dtypes: dict[torch.dtype, torch.dtype]) -> "Call":
        """The same call in other dtypes, metadata included."""
        inputs, output = map_aggregate(
            (self.inputs, self.output), lambda value: tensors.cast(value, dtypes)
        )
        retyped = self.map_arguments(lambda argument: tensors.cast(argument, dtypes))
        return replace(retyped, inputs=inputs, output=output)

    def fits(self, values: Sequence[Any]) -> bool:
        return all(map(fits, self.inputs, values))


def fits(metadata: Any, value: Any) -> bool:
    """Whether a value has the dtype, the rank and the fixed sizes that the graph recorded."""
    if not isinstance(metadata, torch.Tensor):
        return True
    return (
        isinstance(value, torch.Tensor)
        and (metadata.dtype, metadata.ndim) == (value.dtype, value.ndim)
        and all(
            not isinstance(recorded, int) or recorded == size
            for recorded, size in zip(metadata.shape, value.shape, strict=True)
        )
    )


def is_assertion(op: str) -> bool:
    return op.startswith(("aten._assert", "aten.sym_constrain_range"))


def op_name(target: Any) -> str:
    """A dotted name, never an address."""
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if isinstance(target, str | OpOverload | OpOverloadPacket):
        return str(target)
    module = getattr(target, "__module__", None) or "builtins"
    return f"{module.lstrip('_')}.{getattr(target, '__name__', type(target).__name__)}"


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"{type(value).__name__}:{value}"
    described = tensors.info(value)
    return f"{described}{described.stride}"
