"""``opcheck.compile_openvino``"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from opcheck.api.launch import check_target, launch, require_good_input
from opcheck.api.targets import Target
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.results import messages
from opcheck.runtimes import registry
from opcheck.support.errors import InputError


class CompileError(RuntimeError):
    """OpenVINO cannot compile the program, or the blob does not match PyTorch."""

    def __init__(self, message: str, diagnostics: Report) -> None:
        super().__init__(message)
        self.diagnostics = diagnostics
        """The node checks, which say where."""


def compile_openvino(
    program: Any, compile_specs: Mapping[str, str | bytes] | Iterable[Any] = ()
) -> bytes:
    """Compile an ``ExportedProgram``, ExecuTorch's edge dialect included, to an OpenVINO blob.

    ``compile_specs`` are a mapping, pairs, or objects with ``key`` and ``value``: ``device`` and
    OpenVINO's properties. The blob has the static shapes of the example inputs. It is returned only
    if, imported again, it matches eager PyTorch; otherwise this raises ``CompileError``.
    """
    import torch

    if not isinstance(program, torch.export.ExportedProgram):
        raise InputError(f"The program must be an ExportedProgram, not {type(program).__name__}.")
    options = Options(runtime=registry.OPENVINO_FX, runtime_options=_as_text(compile_specs))
    return compile_target(Target(program), options)


def compile_target(target: Target, options: Options) -> bytes:
    import torch

    from opcheck.api.child.blob_check import arguments_for, verified_blob

    outcome = launch(partial(verified_blob, target, options), target, options)
    if isinstance(outcome, bytes):
        return outcome
    if isinstance(outcome, Report):
        raise RuntimeError(f"opcheck failed {require_good_input(outcome).runs[0].errors[0]}")

    if isinstance(target.model, torch.export.ExportedProgram):
        args, kwargs = arguments_for(target.model)
    else:
        args, kwargs = target.args, target.kwargs or {}
    static = replace(target, args=args, export_kwargs={"kwargs": kwargs})
    report = check_target(static, replace(options, probes=("example", "materialized")))
    detail = f" {messages.describe_mismatch(outcome.mismatch)}" if outcome.mismatch else ""
    failing = dict.fromkeys(str(r.op) for r in report.runs[0].nodes if r.verdict == "fail")
    where = f" Failing ops: {', '.join(failing)}." if failing else " No single node fails."
    raise CompileError(f"The model {messages.sentence(outcome.summary)}{detail}{where}", report)


def _as_text(specs: Mapping[str, str | bytes] | Iterable[Any]) -> dict[str, str]:
    options = {}
    listed: Iterable[Any] = specs.items() if isinstance(specs, Mapping) else specs
    for spec in listed:
        try:
            key, value = (spec.key, spec.value) if hasattr(spec, "key") else spec
            options[key] = value if isinstance(value, str) else value.decode()
        except (AttributeError, TypeError, ValueError):
            raise InputError(
                f"A compile spec is a key with a value of text or UTF-8 bytes, not {spec!r}."
            ) from None
    return options
