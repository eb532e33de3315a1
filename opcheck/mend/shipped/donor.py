"""A right ONNX model of the reference, to take nodes from."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import version_converter

from opcheck.checks.cases import Case
from opcheck.checks.file.cases import FileCases
from opcheck.checks.file.comparison import Comparison
from opcheck.checks.file.sides import Sides
from opcheck.fx import tensors
from opcheck.isolation.forking import isolated
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs
from opcheck.models.module_reference import ModuleReference
from opcheck.models.onnx_reference import OnnxReference
from opcheck.onnx_graph.file import OnnxFile, declared_shape
from opcheck.onnx_graph.pieces import save_with_external_data, with_weights_inside
from opcheck.support import debug

_LEAST_DYNAMO_OPSET = 18


@dataclass(frozen=True)
class Donor:
    """It has the opset of the file."""

    reference: OnnxReference
    positions: Sequence[int]
    """Of its inputs, among those of the user's reference."""

    def case(self, case: Case) -> Case:
        inputs = self.reference.leaves_of([case.inputs[at] for at in self.positions])
        return Case(case.probe, inputs, self.reference.run(inputs), case.trigger)


def find_donor(sides: Sides, comparison: Comparison, cases: Sequence[Case]) -> Donor | None:
    """The first that is right on all the cases."""
    reference, folder = comparison.reference, sides.worker.folder
    if isinstance(reference, OnnxReference):
        positions = list(range(len(reference.example)))
        if opset_of(reference.file) == opset_of(comparison.file):
            return Donor(reference, positions)
        with contextlib.suppress(RuntimeError, ValueError):
            converted = _converted(reference.file, opset_of(comparison.file), folder / "donor.onnx")
            return Donor(sides.onnx_reference(converted, reference.example), positions)
        return None
    for path in _exports(comparison, folder):
        try:
            file = _with_inputs_of(comparison.file, path)
            used = [comparison.pairing.inputs[value.name] for value in file.inputs]
            given = [reference.example[at] for at in used]
            donor = Donor(sides.onnx_reference(file, given), used)
            if opset_of(file) == opset_of(comparison.file) and all(
                _is_right(donor, comparison, case) for case in cases if case.probe != "edge"
            ):
                return donor
        except Exception as error:  # Then the other exporter may do better.
            debug.note_error("while trying a donor", error)
    return None


def opset_of(file: OnnxFile) -> int:
    imports = file.model.opset_import
    return max((each.version for each in imports if each.domain in ("", "ai.onnx")), default=0)


class _AsTheFile(torch.nn.Module):
    """The module, with the inputs and the outputs that the file has."""

    def __init__(self, comparison: Comparison, inputs: Sequence[Any]) -> None:
        super().__init__()
        reference = comparison.reference
        assert isinstance(reference, ModuleReference)
        self.model, self._oracle = reference.exportable, reference.oracle
        self._pairing, self._inputs = comparison.pairing, inputs

    def forward(self, *given: torch.Tensor) -> tuple[Any, ...]:
        inputs = list(self._inputs)
        for position, value in zip(self._pairing.inputs.values(), given, strict=True):
            inputs[position] = value
        args, kwargs = self._oracle.arguments(inputs)
        leaves = tensors.leaves(self.model(*args, **kwargs))
        numbers = [
            leaf for leaf in leaves if isinstance(leaf, torch.Tensor | int | float | torch.SymInt)
        ]
        return tuple(self._pairing.expected(numbers))


def _exports(comparison: Comparison, folder: Path) -> Iterator[Path]:
    """The exporter that is likelier to have made the file goes first."""
    file, pairs = comparison.file, comparison.pairing
    # An exporter takes a size of 1 for fixed.
    larger = FileCases(comparison.reference, pairs, comparison.options).sizes()
    inputs = next(larger, comparison.example).inputs
    given = tuple(torch.as_tensor(inputs[at]) for at in pairs.inputs.values())
    shapes = {value.name: declared_shape(value) or () for value in file.inputs}
    axes = {
        name: [axis for axis, size in enumerate(shapes[name]) if isinstance(size, str)]
        for name in pairs.inputs
    }
    automatic = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values())
    ways: list[dict[str, Any]] = [
        {"dynamo": True, "dynamic_shapes": (automatic,) if any(automatic) else None},
        {"dynamo": False, "dynamic_axes": {name: each for name, each in axes.items() if each}},
    ]
    names: dict[str, Any] = {"input_names": list(pairs.inputs), "output_names": list(pairs.outputs)}
    model = _AsTheFile(comparison, inputs)
    model.training = False
    for number, way in enumerate(ways if opset_of(file) >= _LEAST_DYNAMO_OPSET else ways[::-1]):
        path = folder / f"donor_{number}" / "donor.onnx"
        path.parent.mkdir()

        def export(path: Path = path, way: dict[str, Any] = way) -> None:
            torch.onnx.export(model, given, path, opset_version=opset_of(file), **names, **way)

        try:
            isolated(export, comparison.options.fix_timeout)
        except Exception as error:
            debug.note_error("while exporting a donor", error)
        else:
            yield path


def _with_inputs_of(file: OnnxFile, path: Path) -> OnnxFile:
    """The TorchScript exporter drops the inputs that it does not use."""
    donor = OnnxFile(path)
    kept = {value.name for value in donor.inputs}
    if dropped := [value for value in file.inputs if value.name not in kept]:
        model = onnx.load(path, load_external_data=False)
        model.graph.input.extend(dropped)
        onnx.save(model, path)
        return OnnxFile(path)
    return donor


def _is_right(donor: Donor, comparison: Comparison, case: Case) -> bool:
    pairs, reference = comparison.pairing, comparison.reference
    judge = OutputJudge(
        pairs.expected(case.expected), lambda: map(pairs.expected, reference.noise(case.inputs))
    )
    return not isinstance(judge.compare(donor.case(case).expected), Differs)


def _converted(file: OnnxFile, opset: int, path: Path) -> OnnxFile:
    model = onnx.ModelProto()
    model.CopyFrom(file.model)
    save_with_external_data(
        with_weights_inside(file, version_converter.convert_version(model, opset)), path
    )
    return OnnxFile(path)
