"""Candidate scripts for a fault that no single node shows, the most useful first."""

import contextlib
import copy
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcheck.exporter.declared_dims import declared_dims
from opcheck.exporter.steps import Exporter
from opcheck.fx import source, tensors
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.fx.trace import values_at
from opcheck.inputs.materialized import ordinary
from opcheck.judge.compare import magnitudes
from opcheck.models.subject import Subject
from opcheck.repro import script as scripts
from opcheck.repro.inline_source import NotStandalone
from opcheck.repro.script import Name, Script

LARGEST_BYTES = 32_000_000
_STEPS_BACK = (0, 2, 8, 32)
_SMALL_SIZE = 4

Candidate = tuple[Script, bool]
"""A script, and whether it holds values from the user's model."""


def on_the_same_lines(captured: Program, suspects: Sequence[Site]) -> list[Site]:
    """The calls, before decomposition, that the suspects may be pieces of."""
    stacks = {source.stack_of(site.node) for site in suspects}
    return [
        site
        for site in captured.graph.sites.values()
        if site in captured.live and source.stack_of(site.node) in stacks
    ]


def from_graph(
    program: Program,
    suspects: Sequence[Site],
    inputs: Sequence[Any],
    example: Sequence[Any] | None,
    exporter: Exporter,
) -> Iterator[Candidate]:
    """Ever larger pieces that end at the suspects, on made-up values, then real ones."""
    nodes = {site.node for site in suspects if site.node in program.graph.sites}
    tried: list[set[torch.fx.Node]] = []
    for steps in _STEPS_BACK if nodes else ():
        region = _grown(program, nodes, steps)
        if region not in tried:
            tried.append(region)
            with contextlib.suppress(NotStandalone):
                yield from _region_scripts(program, region, inputs, example, exporter)


def from_module(subject: Subject, inputs: Sequence[Any] | None) -> Iterator[Candidate]:
    """Raises ``NotStandalone`` if the module cannot be put in a script."""
    model, exporter = subject.model, subject.exporter
    if not isinstance(model, torch.nn.Module):
        raise NotStandalone("the module is not kept")
    (example, kwargs), dynamic_shapes = exporter.arguments(model, subject.args)
    state = [model.state_dict(), example]
    if kwargs:
        raise NotStandalone("the model takes keyword arguments")
    if not tensors.has_data(state) or tensors.byte_size(state) > LARGEST_BYTES:
        raise NotStandalone("the model is too large, or has no weights")
    declared = declared_dims(model, (example, kwargs), dynamic_shapes)
    axes = [
        scripts.auto_axes([a for leaf, a in declared if leaf == i]) for i in range(len(example))
    ]

    for private in (False, True):
        shown = model if private else copy.deepcopy(model)
        if not private:
            # Not the state dict, which leaves out some buffers and all plain tensors.
            for tensor in tensors.tensors_in([vars(module) for module in shown.modules()]):
                tensor.copy_(_made_up(tensor))
        traced = example if private else list(map(_made_up, example))
        run = traced if inputs is None else inputs if private else list(map(_made_up, inputs))
        yield scripts.from_module(shown, traced, run, exporter, declared and axes), private


def _grown(program: Program, nodes: set[torch.fx.Node], steps: int) -> set[torch.fx.Node]:
    """Constants, sizes and tuples come along for free: cutting there would change the graph."""

    def is_free(node: torch.fx.Node) -> bool:
        is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
        return node.op == "call_function" and (not is_tensor or node not in program.varying)

    region = program.graph.upstream(nodes, is_free)
    for _ in range(steps):
        feeding = {n for node in region for n in node.all_input_nodes if n.op == "call_function"}
        region = program.graph.upstream(region | feeding, is_free)
    return region | {u for node in region for u in node.users if u.target is operator.getitem}


def _region_scripts(
    program: Program,
    region: set[torch.fx.Node],
    inputs: Sequence[Any],
    example: Sequence[Any] | None,
    exporter: Exporter,
) -> Iterator[Candidate]:
    nodes = [node for node in program.graph.nodes if node in region]
    border = list(
        dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in region)
    )
    if any(node.op == "get_attr" for node in border):
        raise NotStandalone("the nodes hold a subgraph")

    def name(node: torch.fx.Node) -> Name:
        return Name(f"self.{node.name}" if node in program.state else node.name)

    body = []
    for node in nodes:
        site = program.graph.sites.get(node)
        if site is None:
            body.append(f"{node.name} = {node.args[0]}[{node.args[1]}]")
        else:
            body.append(
                f"{node.name} = {scripts.call_code(site.call, list(map(name, site.sources)))}"
            )
    ends = [node.name for node in nodes if region.isdisjoint(node.users)]
    body.append(f"return {', '.join(ends)}")

    real = values_at(program, inputs, border)
    fed = [node for node in border if node not in program.state]
    traced = None if example is None else values_at(program, example, fed)
    targets = {node.target for node in nodes}
    custom = {op: each for op, each in exporter.translations.items() if op in targets}
    options = scripts.export_options(exporter, exporter.optimizes)

    choices = [(list(map(_made_up, real)), False), (real, True)]
    if traced is None and any(
        size > _SMALL_SIZE for t in tensors.tensors_in(real) for size in t.shape
    ):
        small = list(map(_corner, real))
        choices = [(list(map(_made_up, small)), False), choices[0], (small, True), choices[1]]
    for values, private in choices:
        if tensors.byte_size(values) <= LARGEST_BYTES:
            named = dict(zip(border, values, strict=True))
            script = scripts.from_ops(
                Script(),
                body,
                {node.name: named[node] for node in fed},
                options,
                custom,
                buffers={node.name: named[node] for node in border if node not in fed},
                example=traced and (traced if private else list(map(_made_up, traced))),
            )
            yield script, private


def _made_up(value: Any) -> Any:
    """Other numbers of the same order of magnitude. Zeros, ones and masks stay as they are."""
    if not isinstance(value, torch.Tensor) or value.dtype == torch.bool or value.numel() == 0:
        return value
    value = value.detach().cpu()
    if value.is_complex():
        return torch.view_as_complex(_made_up(tensors.as_real(value)))
    if not value.is_floating_point():
        share = torch.rand(value.shape, dtype=torch.float64)
        return value.min() + (share * (value.max() - value.min())).round().to(value.dtype)
    rms = magnitudes(value, value.dtype)[1]
    drawn = ordinary(list(value.shape), value.dtype) * 2.0 ** math.frexp(rms)[1] / 2
    plain = (value == 0) | (value.abs() == 1) | ~value.isfinite()
    return torch.where(plain, value, drawn.abs() if bool((value >= 0).all()) else drawn)


def _corner(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value[(slice(_SMALL_SIZE),) * value.ndim].clone()
