"""What a picture of a live graph shows beyond a log's: leaf modules and quantization."""

import textwrap
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch.fx.passes.shape_prop import TensorMetadata

from opcheck.fx import tensors
from opcheck.fx.describe import describe, value_info
from opcheck.results.records import GraphNode

_LINE_LENGTH = 60
_MOST_CHANNELS = 4
_PER_TENSOR = (torch.per_tensor_affine, torch.per_tensor_symmetric)


def annotated(
    graph: torch.export.ExportedProgram | torch.fx.GraphModule,
) -> tuple[list[GraphNode], dict[str, list[str]]]:
    """The nodes, with one more for each tensor of a leaf module, and further lines by name."""
    nodes: dict[str, GraphNode] = {}
    notes: dict[str, list[str]] = {}
    for each in describe(graph):
        node = each.node
        notes[node.name] = [line for value in each.values for line in _tensor_notes(value)]
        if node.kind == "call_module" and not node.subgraph:
            leaf = each.attribute
            notes[node.name] += _module_notes(leaf)
            prefix = node.name[: node.name.rfind("/") + 1]
            for name, role, tensor in _state(leaf):
                target = f"{node.target}.{name}"
                stored = GraphNode(
                    name=prefix + target,
                    kind="get_attr",
                    target=target,
                    role=role,
                    values=(value_info(tensor),),
                )
                nodes[stored.name] = stored
                notes[stored.name] = list(_tensor_notes(tensor))
                node = replace(node, inputs=(*node.inputs, stored.name))
        nodes[node.name] = node
    return list(nodes.values()), notes


def _module_notes(leaf: torch.nn.Module) -> list[str]:
    name = f"{type(leaf).__module__}.{type(leaf).__name__}"
    return [name, *textwrap.wrap(leaf.extra_repr(), _LINE_LENGTH)]


def _state(leaf: torch.nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    yield from ((name, "parameter", tensor) for name, tensor in leaf.named_parameters())
    yield from ((name, "buffer", tensor) for name, tensor in leaf.named_buffers())
    # A quantized module keeps its tensors packed, and has methods that unpack them.
    if hasattr(leaf, "_packed_params"):
        for name in ("weight", "bias"):
            unpack = getattr(leaf, name, None)
            if callable(unpack) and isinstance(tensor := unpack(), torch.Tensor):
                yield name, "parameter", tensor


def _tensor_notes(value: Any) -> Iterator[str]:
    if not isinstance(value, torch.Tensor | TensorMetadata):
        return
    if value.requires_grad:
        yield "requires_grad"
    if value.is_quantized:
        found = value.qparams if isinstance(value, TensorMetadata) else _quantization(value)
        yield from (f"{key}={_brief(setting)}" for key, setting in found.items())


def _quantization(tensor: torch.Tensor) -> dict[str, Any]:
    if not tensors.has_data(tensor):
        return {}
    if (scheme := tensor.qscheme()) in _PER_TENSOR:
        return {"qscheme": scheme, "scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return {
        "qscheme": scheme,
        "scale": tensor.q_per_channel_scales().tolist(),
        "zero_point": tensor.q_per_channel_zero_points().tolist(),
        "axis": tensor.q_per_channel_axis(),
    }


def _brief(setting: Any) -> str:
    if isinstance(setting, list):
        more = [f"… {len(setting)} in all"] if len(setting) > _MOST_CHANNELS else []
        return f"[{', '.join([*map(_brief, setting[:_MOST_CHANNELS]), *more])}]"
    return f"{setting:.6g}" if isinstance(setting, float) else str(setting).removeprefix("torch.")
