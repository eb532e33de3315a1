"""Compiling a program for OpenVINO, and trying the blob before anyone gets it."""

from typing import Any

import torch

from opcheck.api.targets import Target
from opcheck.config.options import Options
from opcheck.exporter import fx_packing
from opcheck.exporter.private import pytree
from opcheck.exporter.steps import Arguments, split_arguments
from opcheck.fx import tensors
from opcheck.fx.call import fits
from opcheck.fx.program import Program
from opcheck.inputs.symbols import example_sizes
from opcheck.judge.case import Case
from opcheck.judge.outcome import Differs, Inconclusive
from opcheck.locate.fx.on_case import OnCase, traits_of
from opcheck.models.candidates import FxCandidate, Host
from opcheck.models.comparison import Comparison
from opcheck.models.model import TIMES_NODE_TIMEOUT, as_difference
from opcheck.models.module_reference import ModuleReference
from opcheck.results import rules
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import InputError, root_cause
from opcheck.support.progress import OnProgress


def arguments_for(exported: torch.export.ExportedProgram) -> Arguments:
    """The program's example inputs, or, where it has kept none, some made from its metadata."""
    if exported.example_inputs is not None and tensors.has_data(exported.example_inputs):
        args, kwargs = exported.example_inputs
        return args, kwargs
    metadata = [node.meta.get("val") for node in Program(fx_packing.plain_aten(exported)).inputs]
    sizes = example_sizes(metadata, exported.range_constraints)

    def made_up(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return sizes.evaluate(value)
        shape = [sizes.evaluate(size) for size in value.shape]
        # 0 and 1 are valid as nearly any index, token or mask.
        if not tensors.is_inexact(value):
            return torch.randint(2, shape, generator=generator).to(value.dtype)
        return torch.randn(shape, generator=generator).to(value.dtype)

    generator = torch.Generator().manual_seed(0)
    arguments: Arguments = pytree.tree_unflatten(map(made_up, metadata), exported.call_spec.in_spec)
    return arguments


def verified_blob(target: Target, options: Options, progress: OnProgress) -> bytes | Differs:
    """The blob, or what is wrong with it. The module, if there is one, is the reference."""
    is_module = not isinstance(target.model, torch.export.ExportedProgram)
    if is_module:
        arguments = split_arguments(target.args, target.export_kwargs.get("kwargs"))
        try:
            with torch.no_grad():
                exported = torch.export.export(target.model, *arguments)
        except Exception as error:
            raise InputError(f"torch.export cannot capture it: {root_cause(error)}") from error
    else:
        exported, arguments = target.model, arguments_for(target.model)
    program = Program(fx_packing.plain_aten(exported))
    if not program.has_weights:
        raise InputError("The program has no weights, so there is nothing to compile.")
    reference = ModuleReference.of_program(program, arguments, options)
    if is_module:
        reference = ModuleReference(target.model, arguments, options, select=program.onnx_outputs)
    if not all(map(fits, [node.meta.get("val") for node in program.inputs], reference.example)):
        raise InputError("The example inputs do not have the program's shapes and dtypes.")
    case = Case("example", [reference.example], "real")
    if isinstance(refusal := reference.answer(case).outputs, Differs):
        raise InputError(f"PyTorch cannot run the program: {refusal.quoted_error}")

    with Worker(OPENVINO_FX, options.runtime_options) as worker, torch.no_grad():
        host = Host(worker, program, options.timeout * TIMES_NODE_TIMEOUT)
        packed, blob = host.pack(program.outputs, static=True), host.new_path(".blob")
        try:
            worker.call("write_blob", str(packed.path), str(blob), timeout=host.timeout)
        except RuntimeFailure as failure:
            return as_difference(failure)
        traits = traits_of(program, has_own_noise=lambda _: True)
        comparison = Comparison(reference, traits, options, worker.describe().settings)
        outcome = OnCase(case, program, comparison)(FxCandidate(host, blob))
        if isinstance(outcome, Inconclusive):
            is_random = outcome.rule is rules.RANDOM
            why = "are random" if is_random else "move with rounding on these inputs"
            raise InputError(f"The blob cannot be verified: the program's outputs {why}.")
        return outcome if isinstance(outcome, Differs) else blob.read_bytes()
