"""From a wrong output to the first FX nodes where the values part."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch.utils._python_dispatch import TorchDispatchMode

from opcheck.exporter.steps import computed_values
from opcheck.fx import tensors
from opcheck.fx.call import is_assertion
from opcheck.fx.graph import Site, run_call
from opcheck.fx.program import Program
from opcheck.judge.compare import distance, magnitudes
from opcheck.judge.model import OutputJudge, Precision
from opcheck.routes.candidates import ModelRunner, SavedModel, removed_afterwards
from opcheck.runtimes.protocol import Optimization, RuntimeFailure

MOST_SUSPECTS = 4
_SECONDS = 60.0
_SAMPLE_SIZE = 512


def without_assertions(site: Site, values: list[Any]) -> Any:
    """Evaluate a captured graph as the exporter will: without the guards that torch inferred."""
    return None if is_assertion(site.call.op) else run_call(site.call, values, without_assertions)


class _Finished(Exception):
    pass


def values_at(program: Program, inputs: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
    """What eager PyTorch computes for these nodes of the main graph."""
    found = {**program.state, **dict(zip(program.inputs, inputs, strict=True))}
    producers = {program.graph.site_of(node) for node in nodes} - {None}

    def evaluate(site: Site, values: list[Any]) -> Any:
        if not producers:
            raise _Finished
        output = without_assertions(site, values)
        if site in producers:
            producers.remove(site)
            found[site.node] = output
        return output

    with contextlib.suppress(_Finished):
        program.run(inputs, evaluate)
    return [found[node] if node in found else found[node.args[0]][node.args[1]] for node in nodes]


class Trace(TorchDispatchMode):
    """A sample of every tensor that a right run computes."""

    supports_higher_order_operators = True

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._relative = precision.relative
        self._samples: dict[tuple[int, ...], list[torch.Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._record(func(*args, **(kwargs or {})))

    def evaluate(self, site: Site, values: list[Any]) -> Any:
        return self._record(without_assertions(site, values))

    def holds(self, output: Any) -> bool:
        return all(map(self._holds, tensors.tensors_in(output)[:1]))

    def _record(self, output: Any) -> Any:
        for tensor in tensors.tensors_in(output) if tensors.has_data(output) else ():
            self._samples.setdefault(tuple(tensor.shape), []).append(_sample(tensor))
        return output

    def _holds(self, tensor: torch.Tensor) -> bool:
        sample = _sample(tensor)
        sizes, rms = magnitudes(sample, sample.dtype)
        return any(
            seen.shape == sample.shape
            and not (distance(seen, sample) > self._relative * (sizes + rms)).any()
            for seen in self._samples.get(tuple(tensor.shape), ())
        )


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensors.as_real(tensor).flatten()
    return flat[:: max(1, len(flat) // _SAMPLE_SIZE) | 1].to(torch.float64, copy=True)


def in_graph(program: Program, inputs: Sequence[Any], output: int, trace: Trace) -> list[Site]:
    """The earliest nodes, behind a wrong output, from which on no value occurs in the right run."""
    strange: set[torch.fx.Node] = set()
    current: list[Site] = []

    def evaluate(site: Site, values: list[Any]) -> Any:
        current[:] = [site]
        result = without_assertions(site, values)
        if not trace.holds(result):
            strange.add(site.node)
        return result

    try:
        program.run(inputs, evaluate)
    except Exception:
        return current

    def is_strange(node: torch.fx.Node) -> bool:
        site = program.graph.site_of(node)
        return site is not None and site.node in strange

    region = program.graph.upstream(program.outputs[output : output + 1], is_strange)
    sites = [site for node, site in program.graph.sites.items() if node in region]
    varying = [site for site in sites if site.node in program.varying] or sites
    return varying[:2]


def in_runtime(
    program: Program,
    inputs: Sequence[Any],
    output: int | None,
    model: ir.Model | None,
    runner: ModelRunner,
    optimization: Optimization,
    precision: Precision,
) -> list[Site]:
    """Bisect over models cut off at one value. Exposing all values at once would undo fusions."""
    named = _values_by_node(program, model)
    deadline = time.monotonic() + _SECONDS

    def cut_at(*nodes: torch.fx.Node) -> SavedModel:
        if model is None:
            return runner.save_fx(nodes)
        return runner.save(_cut(model, [named[node] for node in nodes]))

    def is_wrong(node: torch.fx.Node, *also: torch.fx.Node) -> bool:
        expected = values_at(program, inputs, [node])
        with removed_afterwards(cut_at(node, *also)) as cut:
            actual = runner.run(cut, inputs, optimization)
        judge = OutputJudge(expected, lambda output: precision, list)
        return isinstance(actual, RuntimeFailure) or judge.judge(actual[:1]) is not None

    wrong = _first_wrong(program, named, output, is_wrong, deadline)
    if wrong is None:
        return []
    # Nodes whose values are gone from the model were merged into this one, or dropped.
    involved = program.graph.upstream([wrong], lambda node: node not in named)
    if optimization != "none" and wrong in named:
        fused = [n for n in wrong.all_input_nodes if n in named and time.monotonic() < deadline]
        involved.update(node for node in fused if not is_wrong(wrong, node))
    found = (program.graph.site_of(node) for node in program.graph.nodes if node in involved)
    sites = [site for site in dict.fromkeys(found) if site]
    return ([site for site in sites if site.node in program.varying] or sites)[-MOST_SUSPECTS:]


def _first_wrong(
    program: Program,
    named: dict[torch.fx.Node, str],
    output: int | None,
    is_wrong: Callable[[torch.fx.Node], bool],
    deadline: float,
) -> torch.fx.Node | None:
    graph = program.graph
    ends = program.outputs if output is None else program.outputs[output : output + 1]
    wrong = ends[0] if len(ends) == 1 else None
    open_nodes = graph.upstream(ends) - {wrong}
    while time.monotonic() < deadline:
        candidates = [node for node in graph.nodes if node in open_nodes and node in named]
        if not candidates:
            break
        middle = candidates[len(candidates) // 2]
        if is_wrong(middle):
            wrong = middle
            open_nodes &= graph.upstream([middle]) - {middle}
        else:
            open_nodes -= graph.upstream([middle])
    return wrong


def _values_by_node(program: Program, model: ir.Model | None) -> dict[torch.fx.Node, str]:
    names = computed_values(model) if model else {n.name: n.name for n in program.graph.nodes}
    return {
        node: names[node.name]
        for node in program.graph.nodes
        if node.op == "call_function"
        and node.name in names
        and not isinstance(node.meta.get("val"), tuple | list)
    }


def _cut(model: ir.Model, names: Sequence[str]) -> ir.Model:
    cut = model.clone()
    values = ir.convenience.create_value_mapping(cut.graph)
    cut.graph.outputs.clear()
    cut.graph.outputs.extend(values[name] for name in names)
    return RemoveUnusedNodesPass()(cut).model
