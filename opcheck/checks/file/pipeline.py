"""The check of one file, from opening it to the report."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from opcheck.checks.file import baked, whole_file
from opcheck.checks.file.cases import real_case
from opcheck.checks.file.comparison import Comparison, Judged
from opcheck.checks.file.request import FileCheck
from opcheck.checks.file.sides import Sides
from opcheck.checks.file.unloadable import report_rejection
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.locate.file import verdicts
from opcheck.locate.file.diagnosis import Diagnosis, Ranks, diagnose, loss_in_the_runtime, stage_of
from opcheck.locate.file.faults import Fault
from opcheck.models.module_reference import ModuleReference
from opcheck.models.onnx_reference import DoesNotLoad
from opcheck.models.recording import TooMuchToRecord
from opcheck.onnx_graph import narrow
from opcheck.onnx_graph.file import OnnxFile
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.report import Report
from opcheck.results import rules
from opcheck.results.base import Location
from opcheck.results.precision import PrecisionLoss
from opcheck.support.progress import OnProgress


def check_file(request: FileCheck, options: Options, progress: OnProgress) -> Report:
    """Call it in a process of opcheck's own. Bad input and own errors become part of the report."""
    record = RunRecord(request.name, options, request.origin)
    precision = None
    with record.guard("checking the file"), Sides(request, options) as sides:
        try:
            precision = Examination(sides, sides.file, record, progress).run()
        except DoesNotLoad as error:
            if not request.is_against_itself:
                raise
            report_rejection(sides.plain(sides.file), error.failure, record, progress)
    return record.report(file=str(request.path), precision=precision)


class Examination:
    """Fills the record with the results for one file."""

    def __init__(
        self,
        sides: Sides,
        file: OnnxFile,
        record: RunRecord,
        progress: OnProgress,
        ranks: Ranks = "always",
    ) -> None:
        self._sides, self._file, self._record, self._progress = sides, file, record, progress
        self._ranks = ranks
        reference = sides.reference
        example = real_case(reference, "example", reference.example)
        record.runtime = sides.worker.describe()
        self.comparison = Comparison(
            reference, sides.runner(file), example, sides.options, sides.request.traced, sides.trace
        )
        self.judged: list[Judged] = []
        self.diagnoses: list[Diagnosis] = []

    def run(self) -> PrecisionLoss | None:
        comparison, record = self.comparison, self._record
        self.judged = judged = whole_file.judge_all(comparison, self._progress)
        failed = next(iter(whole_file.failures(judged)), None)
        stage = stage_of(comparison, failed, self._plain) if failed else "file"
        lines: list[Location] = []
        unchecked = rules.OWN_ERROR
        with record.guard("looking for the nodes at fault"):
            try:
                self._diagnose(judged, failed, stage)
                unchecked = rules.NOT_LINED_UP
            except TooMuchToRecord:
                unchecked = rules.TOO_LARGE
            reference = comparison.reference
            shows_later = failed and judged[0].level == "none" and stage == "file"
            if failed and shows_later and isinstance(reference, ModuleReference):
                lines = baked.baked_lines(reference, failed.case.inputs)

        first = next(iter(self.diagnoses), None)
        if first and (remark := loss_in_the_runtime(comparison, first)):
            record.caveats.append(remark)
        faults = self._faults(lines)
        stretches = first.stretches if first else ()
        record.results += verdicts.node_results(
            self._file, stretches, faults, record.origin, unchecked
        )
        record.graph = verdicts.graph_of(self._file, first.walk if first else None, record.results)
        record.results.append(
            whole_file.model_result(comparison, judged, self.diagnoses, lines, stage, record.origin)
        )
        record.caveats += [*comparison.reference.caveats, *comparison.caveats]
        return whole_file.precision_loss(comparison, judged[0], first.layers if first else ())

    def _diagnose(self, judged: Sequence[Judged], failed: Judged | None, stage: str) -> None:
        """The example, the gravest failure, and the user's inputs where they may overflow."""
        comparison, example = self.comparison, judged[0]
        own_stage = stage if example is failed else "file"
        first = diagnose(
            comparison, example, own_stage, self._plain, self._progress, ranks=self._ranks
        )
        self.diagnoses.append(first)
        for each in judged[1:]:
            common = self._plain, self._progress, first
            if each is failed:
                self.diagnoses.append(diagnose(comparison, each, stage, *common, self._ranks))
            elif each.case.probe == "user" and comparison.kind in narrow.HALVES:
                self.diagnoses.append(diagnose(comparison, each, "file", *common, "never"))

    def _faults(self, baked_lines: Sequence[Location]) -> list[Fault]:
        found: dict[object, Fault] = {}
        for diagnosis in self.diagnoses:
            for fault in diagnosis.faults:
                if baked_lines and diagnosis.judged.level != "none":
                    fault = _caused_by(fault, baked_lines)
                found.setdefault(
                    (fault.principal, fault.finding.rule_id, fault.finding.level), fault
                )
        return list(found.values())

    def _plain(self) -> PieceRunner:
        return self._sides.plain(self._file)


def _caused_by(fault: Fault, lines: Sequence[Location]) -> Fault:
    places = tuple(dict.fromkeys([*lines, *fault.finding.suspect_locations]))
    return replace(
        fault,
        finding=structs.replace(
            fault.finding,
            stage="capture",
            party="model",
            suspect_locations=places,
            advice=baked.ADVICE,
        ),
    )
