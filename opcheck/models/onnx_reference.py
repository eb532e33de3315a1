"""An ONNX file as the reference: plain ONNX Runtime on the CPU, with no optimizations."""

import contextlib
import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.judge.case import Inputs, Origin
from opcheck.models.file_recording import FileRecorder
from opcheck.models.habits import Habits, habits_of_file
from opcheck.models.made_up_inputs import inputs_from_shapes
from opcheck.models.model import as_difference
from opcheck.models.reference import Answer, Disturbed, Recipe, Reference, extends
from opcheck.models.trace import Entry, Trace
from opcheck.onnx_graph import op_kinds, same_noise
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import declared_dtype, name_of
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.onnx_graph.stepping import Stepper
from opcheck.runtimes.protocol import Array, RuntimeFailure
from opcheck.support.errors import InputError


class OnnxReference(Reference):
    def __init__(self, runner: PieceRunner, given: Any, seed: int, most_bytes: float) -> None:
        """Without ``given`` inputs, they are made from the declared shapes."""
        super().__init__()
        self._runner, self._most_bytes = runner, most_bytes
        self.file = file = runner.file
        self.input_names = file.input_names
        self._weights_by_name: dict[str, ir.TensorProtocol] = {}
        try:
            runner.run_path(file.path, None, "none")
        except RuntimeFailure as failure:
            raise DoesNotLoad(file.path, failure) from None
        if given is None:
            self.example = self._made_up(seed)
            return
        try:
            self.example = self.leaves_of(given)
        except InputError as error:
            raise InputError(f"The example does not fit the reference: {error}.") from None

    @property
    def output_names(self) -> list[str]:
        return self.file.output_names

    @cached_property
    def habits(self) -> Habits:
        return habits_of_file(self.file, {name: at for at, name in enumerate(self.input_names)})

    @property
    def laws(self) -> set[str]:
        return same_noise.laws_of(self.file.model)

    def _answer_each(
        self, sets: Sequence[Inputs], origin: Origin, recipe: Recipe | None
    ) -> list[Answer]:
        answers = []
        for inputs in sets:
            start = time.perf_counter()
            try:
                answers.append(Answer(self._run(inputs), time.perf_counter() - start))
            except RuntimeFailure as failure:
                answers.append(Answer(as_difference(failure)))
        return answers

    def _run(self, inputs: Inputs) -> list[Tensor]:
        outputs = self._runner.run_path(self.file.path, self._feeds(inputs), "none")
        return [tensors.from_array(output) for output in outputs]

    def draw(self, inputs: Sequence[Any], seed: int) -> list[Tensor]:
        return self._run(inputs)

    def perturbed(
        self, inputs: Inputs, computed_in: torch.dtype | None = None
    ) -> Iterator[list[Tensor]]:
        """Every product is off by as much as another order of summing could make it."""
        trace = self.trace(inputs)
        products = [e for e in trace.entries if op_kinds.is_product(e.op) or e.op == "onnx.Softmax"]
        moved = [entry for entry in products if entry.value.dtype in (np.float32, np.float16)]
        run = self.disturbed(inputs, moved)
        for seed in range(limits.DISTURBED_FILE_RUNS):
            generator = np.random.default_rng(seed)
            with contextlib.suppress(RuntimeFailure):
                yield run({entry: _rounding_of(entry.value, generator) for entry in moved})

    def leaves_of(self, input_set: Any) -> list[Any]:
        names = self.input_names
        if isinstance(input_set, tuple | list) and [type(each) for each in input_set] == [dict]:
            [input_set] = input_set
        if isinstance(input_set, Mapping):
            if missing := [name for name in names if name not in input_set]:
                raise InputError(f"it lacks {missing}, and has {list(input_set)}")
            input_set = [input_set[name] for name in names]
        values = list(input_set) if isinstance(input_set, tuple | list) else [input_set]
        if len(values) != len(names):
            raise InputError(f"it has {len(values)} values, and {self.file.path} takes {names}")
        try:
            arrays = [tensors.to_array(v) if isinstance(v, Tensor) else np.array(v) for v in values]
            return [tensors.from_array(array) for array in self._feeds(arrays).values()]
        except (TypeError, ValueError) as error:
            raise InputError(f"it holds something other than arrays of numbers: {error}") from None

    def _record(self, inputs: Inputs, errors: Mapping[Entry, Array]) -> Trace:
        trace, values = Trace(), self._feeds(inputs)
        entries: dict[str, Entry] = {}
        for position, name in enumerate(self.input_names):
            entries[name] = trace.add(Entry(values[name], key=name, reach=1 << position))
            trace.inputs[position] = entries[name]
        offsets = {str(entry.key): error for entry, error in errors.items()}
        recorder = FileRecorder(trace, self._weights_by_name, self._most_bytes)
        recorder.record(Stepper(self._runner, offsets), values, entries)
        for name, output in zip(self.output_names, self._run(inputs), strict=True):
            trace.outputs.append(entries.get(name) or trace.add(Entry(tensors.to_array(output))))
        return trace

    def disturbed(self, inputs: Sequence[Any], entries: Collection[Entry]) -> Disturbed:
        """One copy of the model, with an input that is added to each of the values."""
        file, edit = self.file, Edit(self.file)
        taken = {*file.producers, *file.stored, *self.input_names}
        fresh = (name for n in itertools.count() if (name := f"opcheck_{n}") not in taken)
        quiet, names = self._feeds(inputs), {}
        for entry in entries:
            value, dtype = str(entry.key), entry.value.dtype
            if value in file.producers and dtype.kind == "f" and not self._is_quantized(value):
                names[entry] = name = next(fresh)
                edit.add("Add", [edit.disown(value), name], [value])
                edit.declare(name, ir.DataType.from_numpy(dtype))
                edit.inputs.append(name)
                quiet[name] = np.zeros((), dtype)
        path = self._runner.save(edit.edited())

        def run(errors: Mapping[Entry, Array]) -> list[Tensor]:
            added = {
                names[entry]: error.reshape(entry.value.shape).astype(entry.value.dtype)
                for entry, error in errors.items()
                if entry in names
            }
            outputs = self._runner.run_path(path, {**quiet, **added}, "none")
            return [tensors.from_array(output) for output in outputs]

        return run

    def weights_like(self, shape: Sequence[int]) -> Iterator[Array]:
        held = self.file.stored.values()
        return (each.numpy() for each in held if extends(each.shape.numpy(), shape))

    def weight(self, entry: Entry) -> Array:
        return self._weights_by_name[entry.weight].numpy()

    def _is_quantized(self, value: str) -> bool:
        node = self.file.producers[value]
        return node.op_type.startswith(("QLinear", "QGemm")) or any(
            reader.op_type.startswith(("QLinear", "QGemm", "Dequantize"))
            for reader in self.file.readers.get(value, ())
        )

    def _feeds(self, inputs: Sequence[Any]) -> dict[str, Array]:
        feeds = {}
        for declared, value in zip(self.file.inputs, inputs, strict=True):
            array = value if isinstance(value, np.ndarray) else tensors.to_array(value)
            feeds[name_of(declared)] = array.astype(declared_dtype(declared), copy=False)
        return feeds

    def _made_up(self, seed: int) -> list[Any]:
        failures = []
        for inputs in inputs_from_shapes(self.file, torch.Generator().manual_seed(seed % 2**63)):
            try:
                self._run(inputs)
            except RuntimeFailure as failure:
                failures.append(failure.text)
            else:
                self.caveats.append("The inputs were made up from the declared shapes.")
                return inputs
        raise InputError(
            f"{self.file.path} does not run on inputs made from its declared shapes. Give real"
            f" ones with --inputs, or as args. The runtime says: {failures[0]}"
        )


class DoesNotLoad(InputError):
    """Plain ONNX Runtime rejects the reference file."""

    def __init__(self, path: Path, failure: RuntimeFailure) -> None:
        super().__init__(f"The reference {path} does not load in ONNX Runtime: {failure.text}")
        self.failure = failure


def _rounding_of(value: Array, generator: np.random.Generator) -> Array:
    sizes = np.abs(np.nan_to_num(value.astype(np.float32), posinf=0, neginf=0))
    reach = sizes * np.finfo(value.dtype).eps
    reach += limits.FREE_EPS * np.finfo(np.float32).eps * (sizes + np.median(sizes))
    return np.asarray(reach * generator.uniform(-1, 1, value.shape))
