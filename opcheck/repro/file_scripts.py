"""Reproductions for a compared file: the nodes at fault, or all of it, with the saved answer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from opcheck.checks.file.pipeline import Examination
from opcheck.checks.record import RunRecord
from opcheck.config.options import Tolerance
from opcheck.fx import tensors
from opcheck.judge.case import Case
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import key_of
from opcheck.locate.file.faults import Fault
from opcheck.onnx_graph import narrow, storage
from opcheck.onnx_graph.arrays import converted
from opcheck.repro import replay
from opcheck.repro import script as scripts
from opcheck.repro.kept import FROZEN, PRIVATE, Reproduction, attach, keep
from opcheck.repro.model_scripts import LARGEST_BYTES
from opcheck.results import rules
from opcheck.results.records import Finding
from opcheck.runtimes.protocol import Array, Optimization

Shown = tuple[ir.Model, Mapping[str, Array], Sequence[Any]]
"""A model, its feeds, and the right outputs."""

_MOST_REPRODUCTIONS = 4
_OF_VALUES = {
    rule.id
    for rule in (
        *(rules.WRONG_VALUES, rules.WRONG_SHAPE, rules.WRONG_WEIGHTS, rules.MODEL_MISMATCH),
        *(rules.RUNTIME_ERROR, rules.MISSING_KERNEL, rules.MODEL_ERROR),
    )
}


def add_file_reproductions(examination: Examination, record: RunRecord) -> None:
    if not record.options.reproductions or not record.runtime.reproduction_code:
        return
    cases = {(e.case.probe, e.case.trigger): e.case for e in examination.judged}
    of_nodes = ((f.principal.op, f.finding, f) for f in examination.faults)
    unexplained = (
        f.finding for f in examination.model.failures if not f.finding.explained_by_nodes
    )
    found = itertools.chain(of_nodes, ((None, finding, None) for finding in unexplained))
    written: dict[tuple[object, ...], Reproduction] = {}
    for op, finding, fault in found:
        case = cases.get((finding.probe, finding.trigger.split("; ")[0]))
        is_new = key_of(op, finding) not in written and len(written) < _MOST_REPRODUCTIONS
        if case and is_new and finding.rule_id in _OF_VALUES:
            pieces = _pieces(examination, fault, case) if fault else iter(())
            candidates = itertools.chain(pieces, _whole_file(examination, case))
            written[key_of(op, finding)] = _first(candidates, op, finding, examination, record)
    attach(written, record)


def _pieces(examination: Examination, fault: Fault, case: Case) -> Iterator[Shown]:
    for walk in (each.walk for each in examination.diagnoses if each.judged.case is case):
        made = [name for node in fault.nodes for name in node.outputs]
        end = next((name for name in reversed(made) if name in walk.matches), None)
        read = {name for node in fault.nodes for name in node.inputs}.difference(made)
        if end and all(name in walk.values or name in walk.file.stored for name in read):
            match = walk.matches[end]
            right = converted(match.entry.value, match.actual.dtype)
            right = right.reshape(match.actual.shape) if right.size == match.actual.size else right
            piece = examination.comparison.runner.piece(fault.nodes, walk.values, [end])
            yield *piece, [tensors.from_array(right)]


def _whole_file(examination: Examination, case: Case) -> Iterator[Shown]:
    comparison = examination.comparison
    file, pairing = comparison.file, comparison.pairing
    if file.size <= LARGEST_BYTES and list(pairing.outputs) == file.output_names:
        feeds = pairing.feeds(case.inputs)
        if list(feeds) == file.input_names:
            yield storage.load(file.path), feeds, comparison.expected(case)


def _first(
    candidates: Iterator[Shown],
    op: str | None,
    finding: Finding,
    examination: Examination,
    record: RunRecord,
) -> Reproduction:
    comparison = examination.comparison
    level: Optimization = "default" if finding.stage == "runtime-optimizer" else "none"
    tolerance = _tolerance(finding, comparison.kind)
    for model, feeds, expected in candidates:
        values = [tensors.from_array(array) for array in feeds.values()]
        if storage.weight_bytes(model) + tensors.byte_size([values, expected]) > LARGEST_BYTES:
            continue
        ClearMetadataAndDocStringPass()(model)  # They hold stack traces, with paths.
        how = comparison.runner.worker, level, tolerance, record.options.timeout
        outcome = replay.outcome_on(content := storage.serialized(model), feeds, expected, *how)
        if isinstance(outcome, Differs) and bool(outcome.quoted_error) == bool(
            finding.quoted_error
        ):
            script = scripts.from_onnx(content, values, expected)
            return keep(
                record, op or "the file", finding, script, level, tolerance, [FROZEN, PRIVATE]
            )
    return Reproduction(note="No reproduction was written: no piece that is small enough shows it.")


def _tolerance(finding: Finding, kind: str) -> Tolerance:
    """Wide enough for the file's rounding, and narrow enough for a fault in tiny values."""
    relative = 1e-3 if not kind else 1e-2 if kind in narrow.HALVES else 0.1
    error = float(finding.mismatch.max_error) if finding.mismatch else 1.0
    return relative, float(f"{min(relative, error / 10):.2g}")
