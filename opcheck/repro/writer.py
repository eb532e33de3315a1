"""One reproduction for each distinct failure: the first candidate that really shows it."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from msgspec.structs import replace

from opcheck.checks.findings import Findings
from opcheck.checks.model.compare import ModelEvidence, WholeModel
from opcheck.checks.model.first_wrong_stage import Ladder
from opcheck.checks.nodes.observations import Evidence, Ledger, failure_key
from opcheck.checks.nodes.runner import Bench, Outcome, Trial
from opcheck.checks.nodes.verdicts import Verdicts
from opcheck.config.options import Options, Tolerance
from opcheck.exporter.kernel_cache import forget_recurrent_kernels
from opcheck.exporter.lowering import Lowered
from opcheck.fx import tensors
from opcheck.fx.graph import Site
from opcheck.judge.compare import Difference, align, outside_tolerance
from opcheck.probes.materialized import Materializer
from opcheck.probes.symbols import Sizes, symbols_in
from opcheck.repro import folder as reproductions
from opcheck.repro import model_scripts, node_scripts
from opcheck.repro import script as scripts
from opcheck.repro.inline_source import NotStandalone
from opcheck.repro.model_scripts import Candidate
from opcheck.repro.script import Script
from opcheck.results import messages, rules
from opcheck.results.records import Finding
from opcheck.routes.candidates import feeds_for
from opcheck.routes.subject import Subject
from opcheck.runtimes.protocol import Optimization, RuntimeFailure
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import root_cause

_SECONDS_IN_ALL = 90.0
_SECONDS_TO_SHRINK = 3.0
_PRIVATE = "Only values from your model show it, so the folder holds some: look before sharing."
_FROZEN = "It runs the saved ONNX, so it shows a mended runtime but not a mended exporter."
_EXPORT_RAISES = (rules.UNTRANSLATABLE.id, rules.EXPORT_FAILED.id)


class Reproducer:
    def __init__(self, subject: Subject, options: Options, worker: Worker, found: Findings) -> None:
        self._subject = subject
        self._options = options
        self._worker = worker
        self._found = found
        self._deadline: float | None = None

    def for_nodes(
        self, bench: Bench, ledger: Ledger, verdicts: Verdicts, made_up: Materializer, sizes: Sizes
    ) -> None:
        """Errors first, in case the time runs out."""
        places = [
            (finding, site, index)
            for site in ledger.records
            for index, finding in enumerate(verdicts.findings(site))
        ]
        done: dict[tuple[str, ...], dict[str, str]] = {}
        for finding, site, index in sorted(places, key=lambda place: messages.gravity(place[0])):
            key = failure_key(site.call.op, finding)
            if key not in done:
                evidence = ledger.evidence.get(key)
                done[key] = self._guarded(
                    self._node, site, finding, evidence, bench, made_up, sizes
                )
            ledger.records[site].findings[index] = replace(finding, **done[key])

    def for_model(self, whole_model: WholeModel, ladder: Ladder) -> None:
        for stage, evidence in whole_model.evidence.items():
            findings = whole_model.findings
            names = tuple(site.name for site in evidence.suspects)
            for index, finding in enumerate(findings):
                if (finding.stage, finding.suspects) == (stage, names):
                    fields = self._guarded(self._model, finding, evidence, ladder)
                    findings[index] = replace(finding, **fields)
                    break

    def for_export(self, finding: Finding) -> Finding:
        def write() -> dict[str, str]:
            candidates = model_scripts.from_module(self._subject, None)
            return self._first_that_fails("the export", finding, candidates, "default", (0, 0))

        return replace(finding, **self._guarded(write))

    def _guarded(self, write: Any, *arguments: Any) -> dict[str, str]:
        """The fields to add to a finding. Failing to reproduce it must not lose the finding."""
        if not self._options.reproductions or not self._worker.describe().reproduction_code:
            return {}
        self._deadline = self._deadline or time.monotonic() + _SECONDS_IN_ALL
        try:
            torch.default_generator.manual_seed(self._options.seed % 2**63)
            fields: dict[str, str] = write(*arguments)
        except Exception as error:
            cause = error if isinstance(error, NotStandalone) else root_cause(error)
            return {"reproduction_note": f"No reproduction was written: {cause}."}
        return fields

    def _node(
        self,
        site: Site,
        finding: Finding,
        evidence: Evidence | None,
        bench: Bench,
        made_up: Materializer,
        sizes: Sizes,
    ) -> dict[str, str]:
        exporter, op = self._subject.exporter, site.call.op
        if evidence is None or finding.rule_id == rules.UNTRANSLATABLE.id:
            call, values = site.call, made_up.draw(site.call, sizes, 0)
            found = itertools.chain(
                node_scripts.static(call, values, exporter),
                node_scripts.dynamic(
                    call, values, made_up.draw(call, sizes.doubled(), 0), exporter
                ),
            )
            return self._first_that_fails(op, finding, ((s, False) for s in found), "none", (0, 0))

        evidence = node_scripts.with_made_up_values(bench, evidence, made_up, sizes)
        trial, outcome = evidence.trial, evidence.outcome
        if outcome.rule not in (rules.TIMEOUT, rules.CRASH) and not trial.call.is_control_flow:
            deadline = min(self._deadline or 0, time.monotonic() + _SECONDS_TO_SHRINK)
            trial, outcome = node_scripts.shrunk(bench, trial, outcome, deadline)
        private = not evidence.made_up and bool(tensors.tensors_in(trial.values))
        finding = replace(finding, summary=outcome.summary, mismatch=outcome.mismatch)

        def candidates() -> Iterator[Candidate]:
            yield from (
                (s, private) for s in node_scripts.static(trial.call, trial.values, exporter)
            )
            call, values = evidence.trial.call, evidence.trial.values
            if symbols_in(call.inputs):
                example = made_up.draw(call, sizes, 0)
                yield from (
                    (s, private) for s in node_scripts.dynamic(call, values, example, exporter)
                )

        tolerance = _node_tolerance(trial, outcome)
        with contextlib.suppress(NotStandalone):
            if outcome.rule is not rules.TIMEOUT:
                return self._first_that_fails(op, finding, candidates(), "none", tolerance)
        lowered = bench.lowered(trial.call)
        assert isinstance(lowered, Lowered)
        script = scripts.from_onnx(lowered.runnable, trial.values, trial.call.select(trial.output))
        notes = [_FROZEN, *[_PRIVATE] * private]
        return self._keep(op, finding, script, "none", tolerance, notes)

    def _model(self, finding: Finding, evidence: ModelEvidence, ladder: Ladder) -> dict[str, str]:
        case, exporter = evidence.case, self._subject.exporter
        example = ladder.reference.example
        resized = any(
            getattr(a, "shape", a) != getattr(b, "shape", b)
            for a, b in zip(example, case.inputs, strict=True)
        )
        program, suspects = ladder.program, evidence.suspects
        if finding.stage == "decomposition":
            program = ladder.captured
            suspects = model_scripts.on_the_same_lines(program, suspects)
        pieces = model_scripts.from_graph(
            program, suspects, case.inputs, example if resized else None, exporter
        )
        candidates = itertools.chain(
            () if finding.stage == "capture" else pieces,
            model_scripts.from_module(
                self._subject, None if case.inputs is example else case.inputs
            ),
        )
        relative = ladder.precision(finding.mismatch.output if finding.mismatch else None).relative
        level: Optimization = "default" if finding.stage == "runtime-optimizer" else "none"
        title = ", ".join(dict.fromkeys(site.call.op for site in evidence.suspects)) or "the model"
        return self._first_that_fails(title, finding, candidates, level, (relative, relative))

    def _first_that_fails(
        self,
        title: str,
        finding: Finding,
        candidates: Iterable[Candidate],
        level: Optimization,
        tolerance: Tolerance,
    ) -> dict[str, str]:
        for script, private in candidates:
            if time.monotonic() > (self._deadline or 0):
                raise NotStandalone("the time for reproductions ran out")
            if self._shows(script, finding, level, tolerance):
                return self._keep(title, finding, script, level, tolerance, [_PRIVATE] * private)
        raise NotStandalone("no stand-alone script showed the same failure")

    def _shows(
        self, script: Script, finding: Finding, level: Optimization, tolerance: Tolerance
    ) -> bool:
        """Do what the script would, but with the runtime in the worker. Saves its ONNX too."""
        with (
            tempfile.TemporaryDirectory(dir=self._worker.folder) as folder,
            reproductions.imported(script.code, script.files, Path(folder)) as defined,
        ):
            try:
                expected = tensors.leaves(defined.expected())
            except Exception:
                return False
            try:
                forget_recurrent_kernels()
                model = defined.export().model
            except Exception:
                return finding.rule_id in _EXPORT_RAISES
            inputs = [value for value in defined.inputs if value is not None]
        if finding.rule_id in _EXPORT_RAISES:
            return False
        for node in model.graph.all_nodes():
            node.metadata_props.clear()  # It holds stack traces, with paths.
        model.graph.metadata_props.clear()
        script.files["model.onnx"] = content = ir.to_proto(model).SerializeToString()
        try:
            outputs = self._worker.run(
                content, feeds_for(model, inputs), timeout=self._options.timeout, optimization=level
            )
        except RuntimeFailure:
            return finding.mismatch is None
        actual = list(map(tensors.from_array, outputs))
        aligned = align(expected, actual)
        if isinstance(aligned, Difference):
            return finding.mismatch is None
        pairs = zip(actual, aligned, strict=True)
        return any(outside_tolerance(0, got, want, tolerance) for got, want in pairs)

    def _keep(
        self,
        title: str,
        finding: Finding,
        script: Script,
        level: Optimization,
        tolerance: Tolerance,
        notes: list[str],
    ) -> dict[str, str]:
        folder, files = reproductions.render(
            title,
            finding,
            script.code,
            script.files,
            runner=self._worker.describe().reproduction_code[level],
            tolerance=tolerance,
            versions=self._found.versions,
            notes=notes,
            seconds=self._options.timeout if finding.rule_id == rules.TIMEOUT.id else None,
        )
        self._found.attachments.update({f"{folder}/{name}": data for name, data in files.items()})
        return {"reproduction": folder, "reproduction_note": " ".join(notes)}


def _node_tolerance(trial: Trial, outcome: Outcome) -> Tolerance:
    """One that draws the line at the worst element where the judge drew it."""
    floats = [dtype.to_real() for dtype in trial.call.dtypes if dtype.to_real().is_floating_point]
    eps = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
    rtol = eps * (4 if eps > 1e-4 else 100)
    worst = outcome.mismatch and outcome.mismatch.worst
    if not worst or isinstance(worst.expected, str) or isinstance(worst.allowed, str):
        return rtol, rtol
    if worst.allowed == 0:
        return 0.0, 0.0
    rtol = min(rtol, worst.allowed / max(abs(worst.expected), 1e-300))
    return float(f"{rtol:.2g}"), float(f"{max(0, worst.allowed - rtol * abs(worst.expected)):.2g}")
