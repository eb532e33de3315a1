"""The check of one file, from opening it to the report."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from opcheck.checks import pitfalls
from opcheck.checks.agreement import enter_agreement
from opcheck.checks.file.request import NEEDS_INPUTS, FileCheck
from opcheck.checks.file.sides import Sides
from opcheck.checks.file.unloadable import report_rejection
from opcheck.checks.random_ops import wrong_random_ops
from opcheck.checks.record import RunRecord
from opcheck.checks.whole_model import WholeModel
from opcheck.config.options import Options
from opcheck.inputs.cases import Cases
from opcheck.inputs.clues import FileClues
from opcheck.inputs.courses import Courses
from opcheck.inputs.data.source import Data
from opcheck.inputs.data.stream import Stream
from opcheck.inputs.generation import Generation
from opcheck.inputs.state import Ends
from opcheck.judge.case import Case, Judged
from opcheck.locate.file import verdicts
from opcheck.locate.file.comparison import FileComparison
from opcheck.locate.file.diagnosis import Diagnosis, Ranks, loss_in_the_runtime
from opcheck.locate.file.faults import Fault
from opcheck.locate.file.locator import FileLocator, precision_loss, ranking_in_words
from opcheck.locate.names import other_interface
from opcheck.models.module_reference import ModuleReference
from opcheck.models.onnx_reference import DoesNotLoad
from opcheck.onnx_graph import formats, narrow
from opcheck.onnx_graph.file import OnnxFile
from opcheck.report import Report
from opcheck.results import rules
from opcheck.results.precision import PrecisionLoss
from opcheck.support.errors import InputError
from opcheck.support.progress import OnProgress

_MOST_NAMED = 5

Reproduce = Callable[["Examination", RunRecord], None]


def check_file(
    request: FileCheck, options: Options, progress: OnProgress, reproduce: Reproduce | None = None
) -> Report:
    """Call it in a process of opcheck's own. Bad input and own errors become part of the report."""
    record = RunRecord(request.name, options, request.origin)
    precision = None
    with record.guard("checking the file"), Sides(request, options) as sides:
        try:
            precision = (examination := Examination(sides, sides.file, record, progress)).run()
            with record.guard("writing reproductions"):
                if reproduce:
                    reproduce(examination, record)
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
        own = formats.Format.of(file.model)
        path, self._obstacles = formats.readable_copy(file.path, own, sides.worker)
        file = OnnxFile(path) if self._obstacles else file
        self._file, self._record, self._progress = file, record, progress
        (runner := sides.runner(file)).load_ahead()
        reference, options = sides.reference, sides.options
        request = sides.request
        self._decoder = request.part if request.part and request.part.decodes else None
        # A quantized decoder is judged by its tokens, so its decibels count only if they collapse.
        is_by_tokens = self._decoder and "int" in narrow.kind_of_file(file)
        example = Case("example", [reference.example], "made up" if is_by_tokens else "real")
        if self._decoder:
            roles = zip(self._decoder.inputs.values(), example.inputs, strict=True)
            example = replace(example, masks=[v for role, v in roles if role == "attention_mask"])
        record.runtime = sides.worker.describe()
        self.comparison = comparison = FileComparison(
            reference, runner, example, options, request.traced
        )
        clues = FileClues(reference, comparison.model(), bool(comparison.kind), options.seed)
        self.cases = Cases(clues, options, example)
        self._ends = Ends.of(comparison.pairing, options.state)
        self._courses = Courses(clues, example, self._ends, options)
        if self._decoder:
            tokenizer = request.pretrained and request.pretrained.tokenizer
            known = self._decoder, request.own, tokenizer
            self._courses = Generation(clues, example, self._ends, options, *known)
        if options.min_agreement is not None and not options.has_inputs:
            self._require_tokens(request)
        self._locator = FileLocator(comparison, lambda: sides.plain(file), record, progress, ranks)
        self.model = WholeModel(comparison.model(), comparison, self._locator, record)

    def _require_tokens(self, request: FileCheck) -> None:
        """With no inputs of the user's, only a generator has answers to agree on."""
        loop = self._courses.loop
        is_part_of_one = request.part and request.part.model.can_generate()
        if not (is_part_of_one or (loop and loop.logits is not None)):
            raise InputError(NEEDS_INPUTS)

    @property
    def judged(self) -> list[Judged]:
        return self.model.judged

    @property
    def faults(self) -> list[Fault]:
        return self._locator.faults

    @property
    def diagnoses(self) -> list[Diagnosis]:
        return self._locator.diagnoses

    def run(
        self, streamed: Callable[[Cases, OnProgress], Stream] = Cases.stream
    ) -> PrecisionLoss | None:
        comparison, record, cases, model = self.comparison, self._record, self.cases, self.model
        self._progress("Comparing the whole file", 0, None)
        comparison.expected(cases.example)
        stream = self._locator.stream = streamed(cases, self._progress)
        comparison.begin(stream.head, stream.is_long)
        if Data.of(comparison.options.inputs).is_share:
            model.count(stream)
            enter_agreement(record, comparison, stream)
            return None
        real = itertools.chain([cases.example], stream)
        # A decoder's tokens, mask, positions and cache belong together, as its courses have them.
        made_up = () if self._decoder else itertools.chain(cases.ordinary(), cases.unusual())
        model.check(real, made_up, self._courses)
        enter_agreement(record, comparison, stream)
        model.find_sizes_that_work(cases)
        self._add_pitfalls()
        model.failures += map(pitfalls.unreadable, self._obstacles)

        first, example = next(iter(self.diagnoses), None), self.judged[0]
        stretches, layers = (first.stretches, first.layers) if first else ((), ())
        if (
            first
            and not self._locator.saturates
            and (remark := loss_in_the_runtime(comparison, first))
        ):
            record.caveats.append(remark)
        overall = comparison.overall(example)
        if ratios := overall[:_MOST_NAMED]:
            listed = ", ".join(f"{ratio.name} {ratio.db:.1f} dB" for ratio in ratios)
            model.remarks[
                f"Signal-to-noise ratio: {listed}. {ranking_in_words(layers)}".strip()
            ] = None
        faults, unchecked = self._locator.faults, self._locator.unchecked
        record.results += verdicts.node_results(
            self._file,
            stretches,
            faults,
            record.origin,
            unchecked,
            first.walk.ran_on if first else {},
        )
        record.graph = verdicts.graph_of(self._file, first.walk if first else None, record.results)
        model.enter_result(cases)
        return precision_loss(comparison, overall, self._locator)

    def _add_pitfalls(self) -> None:
        comparison, cases, model = self.comparison, self.cases, self.model
        reference, pairing = comparison.reference, comparison.pairing
        model.failures += other_interface(pairing, reference, comparison.options)
        model.failures += wrong_random_ops(comparison.runner)
        if self._decoder:
            return
        names, paired = reference.output_names, pairing.outputs.values()
        if lacking := [name or str(at) for at, name in enumerate(names) if at not in paired]:
            self._record.caveats.append(f"The file lacks these outputs: {', '.join(lacking)}.")
        known = {*pairing.outputs, *self._ends.kept}
        if extra := [name for name in self._file.output_names if name not in known]:
            self._record.caveats.append(
                f"The reference has nothing to compare with: {', '.join(extra)}."
            )
        if isinstance(reference, ModuleReference) and reference.is_the_module:
            if self._ends.kept and (steps := self._record.steps) and steps.count > 1:
                model.failures = [pitfalls.at_its_state(reference, f) for f in model.failures]
                return
            is_random = bool(comparison.traits.random)
            found = list(
                pitfalls.module_pitfalls(reference, cases.example, cases.other_values, is_random)
            )
            if any(
                each.difference.rule in (rules.STATE_FORGOTTEN, rules.VALUE_BAKED_IN)
                for each in found
            ):
                # The file holds what the module had become by then, which is nobody else's fault.
                self._locator.faults, model.failures = [], []
            model.failures += found
