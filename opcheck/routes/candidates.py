"""Running whole models, with their weights, in a worker."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from opcheck.exporter import fx_packing
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.runtimes.protocol import Optimization, RuntimeFailure
from opcheck.runtimes.worker.client import Worker

_TIMES_NODE_TIMEOUT = 5


@dataclass(frozen=True)
class SavedModel:
    path: Path
    onnx: ir.Model | None = None
    """None on the route that has no ONNX."""

    @property
    def feeds(self) -> Callable[[Sequence[Any]], dict[str, Any]]:
        return functools.partial(feeds_for, self.onnx) if self.onnx else fx_packing.feeds_in_order


class ModelRunner:
    def __init__(self, worker: Worker, program: Program, node_timeout: float) -> None:
        self.worker = worker
        self.timeout = node_timeout * _TIMES_NODE_TIMEOUT
        self._program = program
        self._numbers = itertools.count()
        self._loading: threading.Thread | None = None

    def save(self, model: ir.Model) -> SavedModel:
        """With the weights in a file of their own, so that protobuf's 2 GB limit does not apply."""
        path = self.worker.folder / f"model_{next(self._numbers)}.onnx"
        ir.save(model, path, external_data=f"{path.name}.data")
        return SavedModel(path, model)

    def save_fx(self, outputs: Sequence[torch.fx.Node], *, static: bool = False) -> SavedModel:
        path = self.worker.folder / f"model_{next(self._numbers)}.pt"
        fx_packing.pack_program(self._program, outputs, path, static=static)
        return SavedModel(path)

    def load_in_background(self, saved: SavedModel) -> None:
        def load() -> None:
            # The run that follows meets any failure again, and reports it.
            with contextlib.suppress(Exception):
                self.worker.run(str(saved.path), None, timeout=self.timeout, optimization="default")

        self._loading = threading.Thread(target=load, name="opcheck-load", daemon=True)
        self._loading.start()

    def run(
        self,
        saved: SavedModel,
        inputs: Sequence[Any],
        optimization: Optimization,
        runtime: str | None = None,
        timeout: float | None = None,
    ) -> list[torch.Tensor] | RuntimeFailure:
        if self._loading:
            self._loading.join()
        try:
            outputs = self.worker.run(
                str(saved.path),
                saved.feeds(self._program.onnx_inputs(inputs)),
                timeout=timeout or self.timeout,
                optimization=optimization,
                runtime=runtime,
            )
        except RuntimeFailure as failure:
            return failure
        return [tensors.from_array(output).clone() for output in outputs]


@contextlib.contextmanager
def removed_afterwards(saved: SavedModel) -> Iterator[SavedModel]:
    try:
        yield saved
    finally:
        for path in saved.path.parent.glob(f"{saved.path.name}*"):
            with contextlib.suppress(PermissionError):  # Windows keeps a mapped file.
                path.unlink()


def feeds_for(model: ir.Model, values: Sequence[Any]) -> dict[str, Any]:
    return {
        str(declared.name): tensors.to_array(value, declared.dtype and declared.dtype.numpy())
        for declared, value in zip(model.graph.inputs, values, strict=False)
    }
