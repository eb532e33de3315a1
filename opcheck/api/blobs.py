"""The way in to OpenVINO blobs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from opcheck.api.targets import Target
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.results import messages
from opcheck.runtimes import registry as catalogue
from opcheck.support.errors import InputError, root_cause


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
    options = Options(runtime=catalogue.OPENVINO_FX, runtime_options=_as_text(compile_specs))
    return compile_target(Target(program), options)


def compile_target(target: Target, options: Options) -> bytes:
    import torch

    from opcheck.checks import blob
    from opcheck.checks.nodes.runner import Outcome
    from opcheck.exporter.steps import split_arguments
    from opcheck.isolation import state as isolation

    catalogue.require_known(options.runtime)
    model, module = target.model, None
    with isolation.random_state_kept(), isolation.quiet(), torch.no_grad():
        if isinstance(model, torch.export.ExportedProgram):
            exported, arguments = model, blob.arguments_for(model)
        else:
            module = model
            arguments = split_arguments(target.args, target.export_kwargs.get("kwargs"))
            try:
                exported = torch.export.export(model, *arguments)
            except Exception as error:
                raise InputError(f"torch.export cannot capture it: {root_cause(error)}") from error
        outcome = blob.verified_blob(exported, module, arguments, options)
    if not isinstance(outcome, Outcome):
        return outcome

    from opcheck.api.checking import check_target

    static = replace(target, args=arguments[0], export_kwargs={"kwargs": arguments[1]})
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
