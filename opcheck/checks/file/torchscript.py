"""The check of a TorchScript export, which has no graph of its own to go by."""

import contextlib
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opcheck.checks.file.pipeline import Reproduce, check_file
from opcheck.checks.file.request import FileCheck
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.fx import source
from opcheck.isolation.forking import isolated
from opcheck.judge.case import Case
from opcheck.judge.outcome import Inconclusive
from opcheck.models import escapes
from opcheck.models.module_reference import ModuleReference
from opcheck.report import Report
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.support.errors import root_cause
from opcheck.support.progress import OnProgress

_NAMED_OP = re.compile(r"operator '?(?:aten|prim)::(\w+)")

Raised = tuple[str, Location | None]


def check_traced_export(
    request: FileCheck,
    options: Options,
    settings: Mapping[str, Any],
    exports: bool,
    progress: OnProgress,
    reproduce: Reproduce | None = None,
) -> Report:
    """Without ``exports``, the file is there already."""
    record = RunRecord(request.name, options, request.origin, settings)
    model, mode = request.reference, settings.get("training") or torch.onnx.TrainingMode.EVAL
    if mode == torch.onnx.TrainingMode.EVAL:
        model.eval()  # As the exporter does.
    elif mode == torch.onnx.TrainingMode.TRAINING or model.training:
        record.bypass_model(
            Inconclusive(rules.RANDOM, "it was exported in training mode, so leave training= out")
        )
        return record.report()
    progress("Exporting", 0, None)
    raised = isolated(lambda: _export(request, settings)) if exports else None
    with tempfile.TemporaryDirectory(prefix="opcheck-") as folder:
        if not raised and not settings.get("export_params", True):
            request = replace(request, path=Path(folder, "model.onnx"))
            raised = isolated(lambda: _export(request, {**settings, "export_params": True}))
        if not raised:
            return check_file(request, options, progress, reproduce)
    with record.guard("explaining the export's error"):
        _explain(request, options, raised, record)
    return record.report()


def _export(request: FileCheck, settings: Mapping[str, Any]) -> Raised | None:
    try:
        torch.onnx.export(request.reference, request.args, request.path, **settings)
    except Exception as error:
        return root_cause(error), source.location_of_error(error)
    return None


def _explain(request: FileCheck, options: Options, raised: Raised, record: RunRecord) -> None:
    text, location = raised
    reference = ModuleReference.for_a_file(request.reference, request.args, request.kwargs, options)
    reference.expected(Case("example", [reference.example], "real"))
    stage, lines = "capture", [location] if location else []
    if named := _NAMED_OP.search(text):
        stage = "translation"
        with contextlib.suppress(Exception):
            lines = escapes.lines_calling(reference, named[1].strip("_")) or lines
    finding = messages.finding(
        rules.EXPORT_FAILED,
        "cannot be exported with TorchScript",
        quoted_error=text,
        stage=stage,
        probe="example",
        party="pytorch" if named else "",
        advice="Try dynamo=True, or another opset_version.",
        suspect_locations=tuple(lines),
    )
    place = next(iter(lines), request.origin)
    record.results.append(messages.failed([finding], "model", location=place))
