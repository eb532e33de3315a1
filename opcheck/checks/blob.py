"""Compiling a program for OpenVINO, and trying the blob before anyone gets it."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from opcheck.checks.cases import InputSet
from opcheck.checks.model.compare import output_judge
from opcheck.checks.nodes.runner import Outcome
from opcheck.checks.oracle import Reference
from opcheck.config.options import Options
from opcheck.exporter import fx_packing
from opcheck.exporter.steps import Arguments
from opcheck.fx import tensors
from opcheck.fx.call import fits
from opcheck.fx.program import Program
from opcheck.probes.materialized import ordinary
from opcheck.probes.symbols import example_sizes
from opcheck.routes.candidates import ModelRunner, SavedModel
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import InputError, root_cause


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
        return ordinary(shape, torch.bool if tensors.is_integer(value) else value.dtype).to(
            value.dtype
        )

    torch.default_generator.manual_seed(0)
    arguments: Arguments = pytree.tree_unflatten(map(made_up, metadata), exported.call_spec.in_spec)
    return arguments


def verified_blob(
    exported: torch.export.ExportedProgram,
    module: torch.nn.Module | None,
    arguments: Arguments,
    options: Options,
) -> bytes | Outcome:
    """The blob, or what is wrong with it. The module, if there is one, is the reference."""
    program = Program(fx_packing.plain_aten(exported))
    if not program.has_weights:
        raise InputError("The program has no weights, so there is nothing to compile.")
    reference = Reference(module or program.exported, arguments, program)
    if not all(map(fits, [node.meta.get("val") for node in program.inputs], reference.example)):
        raise InputError("The example inputs do not have the program's shapes and dtypes.")
    try:
        case = InputSet("example", reference.example, reference.run_real(reference.example))
    except Exception as error:
        raise InputError(f"PyTorch cannot run the program: {root_cause(error)}") from error

    with Worker(OPENVINO_FX, options.runtime_options) as worker:
        runner = ModelRunner(worker, program, options.timeout)
        packed = runner.save_fx(program.outputs, static=True)
        blob = SavedModel(packed.path.with_suffix(".blob"))
        try:
            worker.call("write_blob", str(packed.path), str(blob.path), timeout=runner.timeout)
        except RuntimeFailure as failure:
            return Outcome.of(failure)
        actual = runner.run(blob, case.inputs, "default")
        settings = worker.describe().settings
        judge = output_judge(case, program, reference, settings, options.tolerance)
        problem = actual if isinstance(actual, RuntimeFailure) else judge.judge(actual)
        if problem:
            return Outcome.of(problem)
        if judge.is_unstable or judge.all_random:
            why = "are random" if judge.all_random else "move with rounding on these inputs"
            raise InputError(f"The blob cannot be verified: the program's outputs {why}.")
        return blob.path.read_bytes()
