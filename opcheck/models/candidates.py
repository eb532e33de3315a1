"""The models that are made from a program, on its way to a runtime."""

import contextlib
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch.fx import Node

from opcheck.exporter import fx_packing
from opcheck.exporter.steps import computed_values
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.fx.trace import without_assertions
from opcheck.judge.outcome import Differs
from opcheck.models.model import Model, as_difference
from opcheck.onnx_graph import formats, same_noise
from opcheck.results import rules
from opcheck.runtimes.protocol import Optimization, RuntimeFailure
from opcheck.runtimes.worker.client import Worker
from opcheck.support import noise
from opcheck.support.errors import root_cause


class Candidate(Model, Protocol):
    """A model that was made from a program, and so can be cut off at one of its nodes."""

    @property
    def computed(self) -> Collection[Node]:
        """The nodes of the decomposed graph at which it can be cut."""

    def cut_at(self, nodes: Sequence[Node]) -> contextlib.AbstractContextManager["Candidate"]: ...


@dataclass(frozen=True)
class EagerCandidate:
    """A graph, run in PyTorch."""

    program: Program
    computed: Collection[Node] = ()

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor] | Differs:
        try:
            outputs = self.program.run(inputs, without_assertions)
        except Exception as error:
            return Differs(rules.RUNTIME_ERROR, "raises in PyTorch", "", root_cause(error))
        return [tensors.as_real(torch.as_tensor(output)) for output in outputs]

    def cut_at(self, nodes: Sequence[Node]) -> contextlib.AbstractContextManager[Candidate]:
        raise NotImplementedError("it computes no node that it could be cut at")


@dataclass(frozen=True)
class Host:
    """The worker that runs the whole models of one program."""

    worker: Worker
    program: Program
    timeout: float

    def new_path(self, suffix: str) -> Path:
        return self.worker.folder / f"{uuid.uuid4().hex}{suffix}"

    def save(self, model: ir.Model) -> "OnnxCandidate":
        """With the weights in a file of their own, so that protobuf's 2 GB limit does not apply."""
        path = self.new_path(".onnx")
        ir.save(model, path, external_data=f"{path.name}.data")
        return OnnxCandidate(self, path, model)

    def load(self, path: Path) -> "OnnxCandidate":
        return OnnxCandidate(self, path, ir.load(path))

    def pack(self, outputs: Sequence[Node], *, static: bool = False) -> "FxCandidate":
        fx_packing.pack_program(self.program, outputs, path := self.new_path(".pt"), static=static)
        return FxCandidate(self, path)

    def run(self, path: Path, feeds: dict[str, Any], **how: Any) -> list[torch.Tensor] | Differs:
        try:
            outputs = self.worker.run(str(path), feeds, timeout=self.timeout, **how)
        except RuntimeFailure as failure:
            return as_difference(failure)
        return [tensors.from_array(output.copy()) for output in outputs]


@dataclass(frozen=True)
class OnnxCandidate:
    """An ONNX file in a runtime."""

    host: Host
    path: Path
    model: ir.Model
    optimization: Optimization = "default"
    runtime: str | None = None
    """If not the worker's own."""
    given: Mapping[str, Any] = field(default_factory=dict)
    """Feeds for inputs that stand in for nodes."""

    _ahead: list[tuple[Sequence[Any], Any]] = field(default_factory=list, init=False, compare=False)

    def run_ahead(self, input_sets: Sequence[Sequence[Any]]) -> None:
        """Each answer is kept for the next ``run`` on that very set."""
        for inputs in input_sets:
            self._ahead.append((inputs, outputs := self.run(inputs)))
            if isinstance(outputs, Differs):
                return

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor] | Differs:
        for position, (known, _) in enumerate(() if noise.is_fresh() else self._ahead):
            if known is inputs:
                outputs: list[torch.Tensor] | Differs = self._ahead.pop(position)[1]
                return outputs
        feeds = feeds_for(self.model, self.host.program.onnx_inputs(inputs)) | dict(self.given)
        how = {"optimization": self.optimization, "runtime": self.runtime}
        copy = self if noise.is_fresh() else self._with_same_noise or self
        return self.host.run(copy.path if self.runtime else copy.readable[0], feeds, **how)

    @cached_property
    def _with_same_noise(self) -> "OnnxCandidate | None":
        if not same_noise.random_nodes(self.model):
            return None
        # Named after the file, so that it goes with a temporary one.
        path = self.host.worker.folder / f"{self.path.name}.{uuid.uuid4().hex[:8]}.onnx"
        ir.save(model := same_noise.with_same_noise(self.model), path, None, f"{path.name}.data")
        return replace(self, path=path, model=model)

    @cached_property
    def readable(self) -> tuple[Path, list[formats.Obstacle]]:
        """The file, or else a copy that the runtime reads, and why that is needed."""
        own = formats.Format.of(self.model)
        if (
            data := Path(f"{self.path}.data")
        ).is_file() and self.host.worker.folder in data.parents:
            own = replace(own, external_data=bool(data.stat().st_size))
        return formats.readable_copy(self.path, own, self.host.worker)

    @cached_property
    def computed(self) -> dict[Node, str]:
        names = computed_values(self.model)
        return {node: names[node.name] for node in _values(self.host.program) if node.name in names}

    @contextlib.contextmanager
    def cut_at(self, nodes: Sequence[Node]) -> Iterator[Candidate]:
        cut = self.model.clone()
        values = ir.convenience.create_value_mapping(cut.graph)
        cut.graph.outputs.clear()
        cut.graph.outputs.extend(values[self.computed[node]] for node in nodes)
        saved = self.holding(RemoveUnusedNodesPass()(cut).model)
        with _removed_afterwards(saved.path):
            yield saved

    def at(self, optimization: Optimization) -> "OnnxCandidate":
        return replace(self, optimization=optimization)

    def holding(self, model: ir.Model) -> "OnnxCandidate":
        return replace(self, path=self.host.save(model).path, model=model)

    def given_values(self, values: Mapping[Node, Any]) -> "OnnxCandidate":
        """The model with these nodes as inputs, which get PyTorch's values."""
        model, given = self.model.clone(), dict(self.given)
        by_name = ir.convenience.create_value_mapping(model.graph)
        for node, value in values.items():
            old = by_name[self.computed[node]]
            array = given[name := f"given_{node.name}"] = tensors.to_array(value)
            new = ir.val(name, ir.tensor(array).dtype, list(array.shape))
            model.graph.inputs.append(new)
            # Through a node, which keeps the old name and may be an output.
            model.graph.insert_before(model.graph[0], copy := ir.node("Identity", [new]))
            ir.convenience.replace_all_uses_with(old, copy.outputs[0], replace_graph_outputs=True)
            copy.outputs[0].name, copy.outputs[0].type, old.name = old.name, new.type, f"{name}_old"
            copy.outputs[0].metadata_props.update(old.metadata_props)
            old.metadata_props.clear()
        return replace(self.holding(RemoveUnusedNodesPass()(model).model), given=given)


@dataclass(frozen=True)
class FxCandidate:
    """A packed FX graph, or a blob, in OpenVINO."""

    host: Host
    path: Path

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor] | Differs:
        feeds = fx_packing.feeds_in_order(self.host.program.onnx_inputs(inputs))
        return self.host.run(self.path, feeds, optimization="default")

    @cached_property
    def computed(self) -> set[Node]:
        return set(_values(self.host.program))

    @contextlib.contextmanager
    def cut_at(self, nodes: Sequence[Node]) -> Iterator[Candidate]:
        packed = self.host.pack(nodes)
        with _removed_afterwards(packed.path):
            yield packed


def feeds_for(model: ir.Model, values: Sequence[Any]) -> dict[str, Any]:
    return {
        str(declared.name): tensors.to_array(value, declared.dtype and declared.dtype.numpy())
        for declared, value in zip(model.graph.inputs, values, strict=False)
    }


def _values(program: Program) -> Iterator[Node]:
    for node in program.graph.nodes:
        if node.op == "call_function" and not isinstance(node.meta.get("val"), tuple | list):
            yield node


@contextlib.contextmanager
def _removed_afterwards(path: Path) -> Iterator[None]:
    try:
        yield
    finally:
        for each in path.parent.glob(f"{path.name}*"):
            with contextlib.suppress(PermissionError):  # Windows keeps a mapped file.
                each.unlink()
