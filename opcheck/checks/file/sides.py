"""Opening the file, its reference and the workers that they run in."""

import contextlib
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from opcheck.checks.file.request import FileCheck
from opcheck.config.options import Options
from opcheck.inputs.data.fitting import first_inputs
from opcheck.inputs.data.source import Data
from opcheck.inputs.generation import PartReference
from opcheck.models.model import TIMES_NODE_TIMEOUT
from opcheck.models.module_reference import ModuleReference
from opcheck.models.onnx_reference import OnnxReference
from opcheck.models.reference import Reference
from opcheck.models.sequences import pack_lists
from opcheck.onnx_graph import containers, narrow
from opcheck.onnx_graph.file import OnnxFile
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import InputError


class Sides:
    """Each part is made when it is first needed. The workers end with the block."""

    def __init__(self, request: FileCheck, options: Options) -> None:
        if options.runtime == OPENVINO_FX:
            raise InputError(f"The runtime {OPENVINO_FX} takes no ONNX file. Use openvino.")
        self.request, self.options = request, options
        self._cleanup = contextlib.ExitStack()
        self.worker = self._cleanup.enter_context(Worker(options.runtime, options.runtime_settings))
        self._timeout = options.timeout * TIMES_NODE_TIMEOUT
        if isinstance(request.reference, Path):
            self._plain_worker.load_ahead(str(request.reference), self._timeout, "none")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def runner(self, file: OnnxFile) -> PieceRunner:
        return PieceRunner(file, self.worker, self._timeout)

    def plain(self, file: OnnxFile) -> PieceRunner:
        """In ONNX Runtime on the CPU, and in a worker of its own, which keeps its own session."""
        return PieceRunner(file, self._plain_worker, self._timeout)

    @cached_property
    def file(self) -> OnnxFile:
        part = self.request.part
        file = part.file if part else OnnxFile(self.request.path)
        return _with_outputs_for(self.options.runtime, file)

    @cached_property
    def reference(self) -> Reference:
        request, options = self.request, self.options
        if request.part:
            return PartReference.of(request.part, options)
        if not isinstance(request.reference, Path):
            if narrow.kind_of_file(self.file) not in narrow.HALVES:
                # The caller's autocast is not in this file, and would only blur the reference.
                self._cleanup.enter_context(torch.autocast("cpu", enabled=False))
            pack_lists(request.reference, self.file)
            return ModuleReference.for_a_file(
                request.reference, request.args, request.kwargs, options
            )
        given = request.kwargs or request.args
        if given is None or (isinstance(given, tuple | list | dict) and not given):
            given = None
        file = self.file if request.is_against_itself else OnnxFile(request.reference)
        if given is None and options.has_inputs:
            given = first_inputs(Data.of(options.inputs), file)
        return self.onnx_reference(file, given)

    def onnx_reference(self, file: OnnxFile, given: object) -> OnnxReference:
        most_bytes = self.options.memory_limit_gb * 1e9
        return OnnxReference(self.plain(file), given, self.options.seed, most_bytes)

    @cached_property
    def _plain_worker(self) -> Worker:
        settings = self.options.runtime_settings
        library = {key: settings[key] for key in settings.keys() & {"custom_ops_library"}}
        return self._cleanup.enter_context(Worker("onnxruntime", library))


def _with_outputs_for(runtime: str, file: OnnxFile) -> OnnxFile:
    for value in file.outputs:
        if runtime != "onnxruntime" and not containers.is_numeric(value):
            raise InputError(
                f"The output {value.name} of {file.path} is text, a sequence or a map. Only the"
                " runtime onnxruntime can give those."
            )
    return file
