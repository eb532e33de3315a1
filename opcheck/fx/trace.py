"""The values inside a run of a graph or a module."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opcheck.exporter.private import TorchDispatchMode
from opcheck.fx import tensors
from opcheck.fx.call import is_assertion
from opcheck.fx.graph import Evaluate, Site, run_call
from opcheck.fx.program import Program

_SAMPLE_SIZE = 512
_GLANCE = 8


def without_assertions(site: Site, values: list[Any]) -> Any:
    """Evaluate a captured graph as the exporter will: without the guards that torch inferred."""
    return None if is_assertion(site.call.op) else run_call(site.call, values, without_assertions)


class _Finished(Exception):
    pass


def values_at(
    program: Program,
    inputs: Sequence[Any],
    nodes: Sequence[Any],
    evaluate: Evaluate = without_assertions,
) -> list[Any]:
    """What eager PyTorch computes for these nodes of the main graph."""
    found = {**program.state, **dict(zip(program.inputs, inputs, strict=True))}
    producers = {program.graph.site_of(node) for node in nodes} - {None}

    def until_found(site: Site, values: list[Any]) -> Any:
        if not producers:
            raise _Finished
        output = None if is_assertion(site.call.op) else evaluate(site, values)
        if site in producers:
            producers.remove(site)
            found[site.node] = output
        return output

    with contextlib.suppress(_Finished):
        program.run(inputs, until_found)
    return [found[node] if node in found else found[node.args[0]][node.args[1]] for node in nodes]


class Trace:
    """A sample of every tensor that a right run computes."""

    def __init__(self, relative: float) -> None:
        self._relative = relative
        self._samples: dict[tuple[int, ...], list[torch.Tensor]] = {}
        self._glances: dict[tuple[int, ...], torch.Tensor] = {}

    def evaluate(self, site: Site, values: list[Any]) -> Any:
        return self._record(without_assertions(site, values))

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return _Watching(self._record)

    def holds(self, output: Any) -> bool:
        return all(map(self._holds, tensors.tensors_in(output)[:1]))

    def _record(self, output: Any) -> Any:
        for tensor in tensors.tensors_in(output) if tensors.has_data(output) else ():
            self._samples.setdefault(_shape(tensor), []).append(_sample(tensor))
        return output

    def _holds(self, tensor: torch.Tensor) -> bool:
        """A glance at a few elements of all samples at once leaves few to read in full."""
        shape, sample = _shape(tensor), _sample(tensor)
        if shape not in self._samples:
            return False
        if shape not in self._glances:
            self._glances[shape] = torch.stack([each[:_GLANCE] for each in self._samples[shape]])
        sizes = sample.abs().where(sample.abs() < 1e30, 0)
        allowed = self._relative * (sizes + sizes.square().mean().sqrt())
        near = ((self._glances[shape] - sample[:_GLANCE]).abs() <= allowed[:_GLANCE]).all(1)
        seen = (self._samples[shape][index] for index in near.nonzero().flatten().tolist())
        return any(bool(((each - sample).abs() <= allowed).all()) for each in seen)


class _Watching(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, record: Callable[[Any], Any]) -> None:
        super().__init__()
        self._record = record

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._record(func(*args, **(kwargs or {})))


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape, *[2] * tensor.is_complex())


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """With NaN and the infinities as numbers that only equal themselves."""
    flat = tensors.as_real(tensor).flatten()
    sample = flat[:: max(1, len(flat) // _SAMPLE_SIZE) | 1].to(torch.float64, copy=True)
    return sample.nan_to_num_(nan=1e300, posinf=1e301, neginf=-1e301)
