"""A right ONNX model of the reference, to take nodes from."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opcheck.checks.file.sides import Sides
from opcheck.fx import tensors
from opcheck.inputs.clues import FileClues
from opcheck.inputs.sizes import SizeCases
from opcheck.isolation.forking import isolated
from opcheck.judge.case import Case
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs
from opcheck.locate.file.comparison import FileComparison
from opcheck.models.module_reference import ModuleReference
from opcheck.models.onnx_reference import OnnxReference
from opcheck.onnx_graph.building import declare_like
from opcheck.onnx_graph.editing import Edit, with_opset
from opcheck.onnx_graph.file import OnnxFile, declared_shape, name_of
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
        return replace(case, steps=[inputs])


def find_donor(sides: Sides, comparison: FileComparison, cases: Sequence[Case]) -> Donor | None:
    """The first that is right on all the cases."""
    reference, folder = comparison.reference, sides.worker.folder
    if isinstance(reference, OnnxReference):
        positions = list(range(len(reference.example)))
        if reference.file.opset == comparison.file.opset:
            return Donor(reference, positions)
        with contextlib.suppress(RuntimeError, ValueError):
            converted = with_opset(reference.file, comparison.file.opset, folder / "donor.onnx")
            return Donor(sides.onnx_reference(converted, reference.example), positions)
        return None
    for path in _exports(comparison, cases, folder):
        try:
            file = _with_inputs_of(comparison.file, path)
            used = [comparison.pairing.inputs[name_of(value)] for value in file.inputs]
            given = [reference.example[at] for at in used]
            donor = Donor(sides.onnx_reference(file, given), used)
            if file.opset == comparison.file.opset and all(
                _is_right(donor, comparison, case) for case in cases if case.level == "error"
            ):
                return donor
        except Exception as error:  # Then the other exporter may do better.
            debug.note_error("while trying a donor", error)
    return None


class _AsTheFile(torch.nn.Module):
    """The module, with the inputs and the outputs that the file has."""

    def __init__(self, comparison: FileComparison, inputs: Sequence[Any]) -> None:
        super().__init__()
        reference = comparison.reference
        assert isinstance(reference, ModuleReference)
        self.model, self._arguments = reference.exportable, reference.arguments
        self._pairing, self._inputs = comparison.pairing, inputs

    def forward(self, *given: torch.Tensor) -> tuple[Any, ...]:
        inputs = list(self._inputs)
        for position, value in zip(self._pairing.inputs.values(), given, strict=True):
            inputs[position] = value
        args, kwargs = self._arguments(inputs)
        leaves = tensors.leaves(self.model(*args, **kwargs))
        numbers = [
            leaf for leaf in leaves if isinstance(leaf, torch.Tensor | int | float | torch.SymInt)
        ]
        return tuple(self._pairing.expected(numbers))


def _exports(comparison: FileComparison, cases: Sequence[Case], folder: Path) -> Iterator[Path]:
    """The exporter that is likelier to have made the file goes first."""
    file, pairs = comparison.file, comparison.pairing
    # An exporter takes a size of 1 for fixed.
    clues = FileClues(comparison.reference, comparison.model(), False, comparison.options.seed)
    inputs = next(iter(SizeCases(clues, cases[0], comparison.options.seed).near), cases[0]).inputs
    given = tuple(torch.as_tensor(inputs[at]) for at in pairs.inputs.values())
    shapes = {name_of(value): declared_shape(value) or () for value in file.inputs}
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
    for number, way in enumerate(ways if file.opset >= _LEAST_DYNAMO_OPSET else ways[::-1]):
        path = folder / f"donor_{number}" / "donor.onnx"
        path.parent.mkdir()

        def export(path: Path = path, way: dict[str, Any] = way) -> None:
            torch.onnx.export(model, given, path, opset_version=file.opset, **names, **way)

        try:
            isolated(export, comparison.options.fix_timeout)
        except Exception as error:
            debug.note_error("while exporting a donor", error)
        else:
            yield path


def _with_inputs_of(file: OnnxFile, path: Path) -> OnnxFile:
    """The TorchScript exporter drops the inputs that it does not use."""
    donor = OnnxFile(path)
    kept = {name_of(value) for value in donor.inputs}
    if dropped := [value for value in file.inputs if name_of(value) not in kept]:
        edit = Edit(donor)
        edit.inputs += (name_of(declare_like(edit.value(name_of(v)), v)) for v in dropped)
        edit.save(path := path.with_stem("with_inputs"))
        return OnnxFile(path)
    return donor


def _is_right(donor: Donor, comparison: FileComparison, case: Case) -> bool:
    pairs, reference = comparison.pairing, comparison.reference
    noise = functools.partial(reference.perturbed, case.inputs)
    skipped = range(len(pairs.outputs)) if case.only_finite or case.masks else ()
    judge = OutputJudge(
        comparison.expected(case), lambda: map(pairs.expected, noise()), skipped=skipped
    )
    actual = donor.reference.run(donor.case(case).inputs)
    return not isinstance(actual, Differs) and not isinstance(judge.compare(actual), Differs)
