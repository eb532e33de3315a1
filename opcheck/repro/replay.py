"""Doing what a script would, to see that it shows the failure that it is written for."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from opcheck.config.options import Tolerance
from opcheck.exporter.kernel_cache import forget_recurrent_kernels
from opcheck.fx import tensors
from opcheck.isolation.forking import isolated
from opcheck.isolation.link import Died
from opcheck.judge.compare import align, outside_tolerance
from opcheck.judge.model import gravest
from opcheck.judge.outcome import Differs, Inconclusive, Outcome
from opcheck.models.candidates import feeds_for
from opcheck.models.model import as_difference
from opcheck.repro import folder
from opcheck.repro.script import Script
from opcheck.results import rules
from opcheck.runtimes.protocol import Array, Optimization, RuntimeFailure
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import root_cause

_REJECTED = Inconclusive(rules.NO_VALID_INPUTS)


def outcome_of(
    script: Script, worker: Worker, level: Optimization, tolerance: Tolerance, timeout: float
) -> Outcome:
    """Also adds the script's ONNX to its files."""
    try:
        with tempfile.TemporaryDirectory(dir=worker.folder) as scratch:
            exported = isolated(lambda: _exported(script, Path(scratch)), seconds=timeout)
    except Died:
        return _REJECTED
    if isinstance(exported, Differs | Inconclusive):
        return exported
    expected, script.files["model.onnx"], feeds = exported
    return outcome_on(
        script.files["model.onnx"], feeds, expected, worker, level, tolerance, timeout
    )


def outcome_on(
    model: bytes,
    feeds: Mapping[str, Array],
    expected: Sequence[Any],
    worker: Worker,
    level: Optimization,
    tolerance: Tolerance,
    timeout: float,
) -> Outcome:
    try:
        outputs = worker.run(model, feeds, timeout=timeout, optimization=level)
    except RuntimeFailure as failure:
        return as_difference(failure)
    actual = list(map(tensors.from_array, outputs))
    if isinstance(aligned := align(expected, actual), Differs):
        return aligned
    pairs = zip(actual, aligned, strict=True)
    return gravest(outside_tolerance(0, got, want, tolerance) for got, want in pairs)


def shows(reported: Differs, outcome: Outcome) -> bool:
    if not isinstance(outcome, Differs):
        return False
    if reported.rule is rules.UNTRANSLATABLE:
        is_missing = outcome.quoted_error.startswith("DispatchError")
        raised = replace(reported, rule=rules.EXPORT_FAILED)
        return raised.is_like(outcome) and (is_missing or bool(reported.quoted_error))
    if (
        reported.rule in (rules.WRONG_DTYPE, rules.WRONG_SHAPE)
        and outcome.rule is rules.RUNTIME_ERROR
    ):
        # In a whole file the runtime holds the output to its declared type, and refuses it.
        return any(word in outcome.quoted_error.lower() for word in ("type", "shape"))
    return replace(reported, slight=False).is_like(outcome)


def _exported(
    script: Script, scratch: Path
) -> tuple[list[Any], bytes, Any] | Differs | Inconclusive:
    with folder.imported(script.code, script.files, scratch) as defined:
        try:
            expected = tensors.leaves(defined.expected())
        except Exception:
            return _REJECTED
        try:
            forget_recurrent_kernels()
            model = defined.export().model
        except Exception as error:
            return Differs(rules.EXPORT_FAILED, "cannot be exported", "", root_cause(error))
    ClearMetadataAndDocStringPass()(model)  # They hold stack traces, with paths.
    model.graph.metadata_props.clear()
    feeds = feeds_for(model, [value for value in defined.inputs if value is not None])
    return expected, ir.to_proto(model).SerializeToString(), feeds
