"""A node that reads only weights and constants becomes its result."""

from collections.abc import Collection
from typing import Any

import torch
from torch.export import ExportedProgram

from opcheck.exporter.kept_calls import origin_of
from opcheck.fx import tensors
from opcheck.fx.graph import Graph, Site, eager
from opcheck.fx.program import Program
from opcheck.judge import op_traits

Key = tuple[str | None, str]
"""A node's captured origin and its op. Unlike its name, they outlast another decomposition."""

FOLDED = "opcheck_folded"
"""In the ``meta`` of a node that stands for a result: the op that computed it."""
_ALWAYS_SMALL_BYTES = 4_000_000


def key_of(site: Site) -> Key:
    return origin_of(site.node), site.call.op


def foldable(program: Program) -> set[Site]:
    graph = program.graph
    unsteady = [
        site.node
        for site in graph.sites.values()
        if op_traits.is_random(site.call) or op_traits.is_opaque(site.call)
    ]
    tokens = [node for node, value in program.state.items() if value is None]
    varying = graph.downstream([*program.inputs, *unsteady, *tokens])
    return {s for node, s in graph.sites.items() if node not in varying and _has_small_result(s)}


def fold(exported: ExportedProgram, keys: Collection[Key]) -> None:
    if not keys:
        return
    program, module = Program(exported), exported.graph_module
    sites = [site for site in foldable(program) if key_of(site) in keys]
    holders = {
        node: site
        for site in sorted(sites, key=lambda site: site.name)
        for node in ([site.node] if site.call.used is None else site.node.users)
    }
    needed = program.graph.upstream(holders)
    values = Graph(module, returned=list(holders)).run(
        [program.state.get(node) for node in program.graph.placeholders],
        lambda site, inputs: eager(site, inputs) if site.node in needed else _ANYTHING,
    )
    for (node, site), value in zip(holders.items(), values, strict=True):
        module.register_buffer(name := f"{node.name}_result", value.contiguous().clone())
        with module.graph.inserting_before(node):
            result = module.graph.get_attr(name)
        result.meta["val"] = module.get_buffer(name)
        node.target, node.args, node.kwargs = torch.ops.aten.clone.default, (result,), {}
        node.meta[FOLDED] = site.call.op
    for site in sites:
        if site.call.used is not None:
            module.graph.erase_node(site.node)
    module.recompile()


class _Anything:
    """The value of a node that no folded one reads, and of each of its items."""

    def __getitem__(self, index: int) -> Any:
        return self


_ANYTHING = _Anything()


def _has_small_result(site: Site) -> bool:
    outputs = site.call.select(site.call.output)
    if not outputs or not all(torch.is_tensor(each) and not each.is_complex() for each in outputs):
        return False
    sizes = [
        size for each in tensors.tensors_in([outputs, site.call.inputs]) for size in each.shape
    ]
    return all(isinstance(size, int) for size in sizes) and tensors.byte_size(outputs) <= max(
        _ALWAYS_SMALL_BYTES, tensors.byte_size(site.call.inputs)
    )
