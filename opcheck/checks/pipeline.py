"""All checks of one graph on one runtime, in order."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from opcheck.checks import pitfalls
from opcheck.checks.agreement import enter_agreement
from opcheck.checks.explain import explain
from opcheck.checks.nodes.activations import walk
from opcheck.checks.nodes.examination import NodeExamination
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.nodes.synthetic import MadeUpProbes
from opcheck.checks.nodes.verdicts import Verdicts
from opcheck.checks.random_ops import wrong_random_ops
from opcheck.checks.record import RunRecord
from opcheck.checks.whole_model import WholeModel
from opcheck.fx import source, tensors
from opcheck.fx.describe import describe_program
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.inputs.cases import Cases
from opcheck.inputs.clues import ProgramClues
from opcheck.inputs.courses import Courses
from opcheck.inputs.data.stream import Stream
from opcheck.inputs.program_axes import DynamicAxes
from opcheck.inputs.state import Ends
from opcheck.inputs.symbols import Sizes
from opcheck.isolation.snapshot import Unchanged
from opcheck.judge import limits, op_traits
from opcheck.judge.case import Case
from opcheck.judge.outcome import Differs, Inconclusive
from opcheck.locate import blockers
from opcheck.locate.failure import Failure, party_of
from opcheck.locate.fx.locator import FxLocator
from opcheck.locate.fx.on_case import traits_of
from opcheck.locate.names import crossed_names
from opcheck.models.candidates import OnnxCandidate
from opcheck.models.comparison import Comparison
from opcheck.models.module_reference import ModuleReference
from opcheck.models.module_runs import Rejected
from opcheck.models.route import ExportFailure, Route
from opcheck.models.subject import Subject
from opcheck.onnx_graph.file import OnnxFile, name_of
from opcheck.onnx_graph.formats import EXTERNAL_DATA
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.results import messages, rules
from opcheck.results.records import Finding
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.runtimes.worker.client import Worker
from opcheck.support.progress import OnProgress, no_progress

# The outputs of each such run stay in memory until the nodes are done.
_MOST_AHEAD = 2


@dataclass
class Checked:
    """What a check leaves for reproductions and mending. Its results are in the record."""

    subject: Subject
    route: Route | None = None
    """None if there is no graph."""
    nodes: NodeExamination | None = None
    axes: DynamicAxes | None = None
    failures: list[Failure] = field(default_factory=list)
    """Those of each failing node, then those of the whole model."""


def check_export(
    subject: Subject,
    route: Route,
    worker: Worker,
    record: RunRecord,
    progress: OnProgress = no_progress,
    unchanged: Unchanged | None = None,
    *,
    made_up_inputs: bool = True,
    explains: bool = True,
) -> Checked:
    """Run this under ``torch.no_grad()``, apart from the user's process.

    The nodes come first, since the export may still be running. ``unchanged`` holds the module as
    it was before the export. Without ``explains``, no time goes on exact lines or size patterns.
    """
    pipeline = _Pipeline(subject, route, worker, record, progress, made_up_inputs)
    return pipeline.run(unchanged, explains and made_up_inputs)


class _Pipeline:
    def __init__(
        self,
        subject: Subject,
        route: Route,
        worker: Worker,
        record: RunRecord,
        progress: OnProgress,
        made_up_inputs: bool,
    ) -> None:
        self._subject = subject
        self._route = route
        self._record = record
        self._progress = progress
        self._made_up_inputs = made_up_inputs
        self._program = route.program
        self._probes = record.options.probes
        self._nodes = NodeExamination(
            self._program, NodeRunner(route, worker, record.options), record
        )
        self._axes = DynamicAxes(self._program, subject.declared_dims)
        self._module_error = ""
        self._walked: list[Case] = []

    def run(self, unchanged: Unchanged | None, explains: bool) -> Checked:
        record, nodes = self._record, self._nodes
        record.graph = describe_program(self._program)
        self._progress("Translating nodes", 0, None)
        nodes.find_untranslatable()

        reference, cases, stream, made_up = None, None, None, list[Case]()
        with record.guard("checking the nodes on real inputs"):
            if reference := self._reference(unchanged):
                clues = ProgramClues(reference, self._program, self._axes, record.options)
                stream = self._walk_real_inputs(maker := Cases(clues, record.options))
                cases = maker
        with record.guard("checking the nodes on made-up inputs"):
            if self._made_up_inputs:
                MadeUpProbes(nodes, self._axes, self._progress).run(*self._sizes_for_nodes(cases))
                # The export may still be running, so there is time for the reference's part.
                self._progress("Running the model on other inputs", 0, None)
                made_up = list(cases.ordinary()) if cases else []

        model, failure = None, None
        with record.guard("waiting for the export"):
            shipped = self._route.shipped()
            failure = shipped if isinstance(shipped, ExportFailure) else None
            if reference and cases and not isinstance(shipped, ExportFailure):
                traits = traits_of(self._program, nodes.has_own_noise)
                settings = record.runtime.settings
                comparison = Comparison(reference, traits, record.options, settings)
                locator = FxLocator(self._route, comparison, self._failing_nodes, record)
                model = WholeModel(shipped, comparison, locator, record)
        in_training = self._subject.is_module and self._subject.model.training
        if model and reference and cases and stream:
            with record.guard("checking the whole model"):
                self._progress("Comparing the whole model", 0, None)
                unusual = cases.unusual() if self._made_up_inputs else ()
                comparison.begin(stream.head, stream.is_long)
                real = itertools.chain([cases.example] * ("example" in self._probes), stream)
                model.check(real, itertools.chain(made_up, unusual), self._courses(clues, cases))
                enter_agreement(record, comparison, stream)
                self._add_pitfalls(model, reference, cases)
        if explains:
            with record.guard("finding exact lines and sizes"):
                explain(self._subject, nodes, model, cases)

        is_shipped = not (record.errors or record.input_error) or model or failure
        verdicts = Verdicts(
            nodes,
            record.origin,
            self._route if is_shipped else None,
            bool(model and model.ran_example),
            model.verdict if model else "bypass",
            in_training,
        )
        record.results += map(verdicts.result, self._program.sites)
        failures = [each for site in self._program.sites for each in verdicts.failures(site)]
        failures += self._conclude(model, cases, failure, failures)
        return Checked(self._subject, self._route, nodes, self._axes, failures)

    def _reference(self, unchanged: Unchanged | None) -> ModuleReference | None:
        subject, program, options = self._subject, self._program, self._record.options
        arguments = subject.arguments
        if arguments is None or not program.has_weights or not tensors.has_data(arguments):
            return None
        why = "the module is not kept"
        if subject.is_module and self._made_up_inputs:
            select = program.onnx_outputs
            reference = ModuleReference(subject.model, arguments, options, unchanged, select)
            if traits_of(program).noisy:
                reference.share_noise()
            try:
                assert reference.first_calls
            except Rejected as error:
                # Some modules run only while they are exported. Their program still has an answer.
                why, self._module_error = "the module raises", error.text
                why += f" at {error.location}" if error.location else ""
            else:
                return reference
        elif subject.is_module:
            why = "the module cannot be run apart from your process"
        self._record.caveats.append(
            f"Capture was not checked: the exported program is the reference, since {why}."
        )
        # An edge program can be run only as plain aten.
        is_given = not subject.is_module and options.runtime != OPENVINO_FX
        program = Program(subject.model) if is_given else program
        return ModuleReference.of_program(program, arguments, options)

    def _walk_real_inputs(self, cases: Cases) -> Stream:
        real = self._walked = [cases.example] * ("example" in self._probes)
        for case in real:
            cases.reference.expected(case)
        stream = cases.stream(self._progress)
        for case in stream.head[: limits.MOST_WALKED]:
            cases.reference.expected(case)
            real.append(case)
        others = cases.other_values if self._made_up_inputs and "example" in self._probes else []
        if others and "materialized" in self._probes:
            others = [*others, *cases.ordinary_edges]
        self._route.expect([case.inputs for case in (*real[:_MOST_AHEAD], *others)])
        done, total = itertools.count(1), len(real) * len(self._program.sites)
        for case in real:
            walk(self._nodes, case, lambda: self._progress("Checking nodes", next(done), total))
        return stream

    def _sizes_for_nodes(self, cases: Cases | None) -> list[list[Sizes]]:
        """Other sizes, and empty ones. Without weights, no module can say which it takes."""
        if cases is None:
            aims = self._axes.other_sizes(), self._axes.empty_sizes()
            return [[candidates[0] for candidates in each if candidates] for each in aims]
        near = cases.sizes.near if "shapes" in self._probes else []
        emptied = cases.sizes.emptied if "edge" in self._probes else []
        return [[case.sizes for case in each if case.sizes] for each in (near, emptied)]

    def _courses(self, clues: ProgramClues, cases: Cases) -> Courses | None:
        if not self._made_up_inputs:
            return None
        positions = self._program.onnx_inputs(range(len(cases.example.inputs)))
        inputs = [self._program.inputs[at].name for at in positions]
        outputs = [str(at) for at in range(len(self._program.outputs))]
        if isinstance(shipped := self._route.shipped(), OnnxCandidate):
            graph = shipped.model.graph
            inputs, outputs = ([*map(name_of, each)] for each in (graph.inputs, graph.outputs))
        places = {name: at for at, name in enumerate(outputs[: len(self._program.outputs)])}
        ends = Ends(dict(zip(inputs, positions, strict=False)), places)
        return Courses(clues, cases.example, ends, self._record.options)

    def _failing_nodes(self, case: Case, on_it_alone: bool) -> dict[Site, list[Finding]]:
        observed = self._nodes.observed
        sites = walk(self._nodes, case) if on_it_alone and case not in self._walked else observed
        failing = {
            site: [f.finding for f in observed[site].failures if f.finding.probe == case.probe]
            for site in sites
        }
        return {site: findings for site, findings in failing.items() if findings}

    def _add_pitfalls(self, model: WholeModel, reference: ModuleReference, cases: Cases) -> None:
        route, example = self._route, cases.example
        if untried := self._axes.untried_bounds():
            model.remarks[f"The export assumes {untried}. Larger sizes cost too much to try."] = (
                None
            )
        if not reference.is_the_module:
            why = "the module raises" if self._module_error else "the module is not kept"
            model.remarks[f"The exported program is the reference, since {why}"] = None
        elif in_training := pitfalls.training_mode(reference, example, self._program):
            model.failures = [in_training, *_not_caused_by_training(model.failures)]
        else:
            is_random = any(map(self._nodes.has_own_noise, self._program.sites))
            others = cases.other_values if "example" in self._probes else []
            model.failures += pitfalls.module_pitfalls(reference, example, others, is_random)
            model.failures += pitfalls.ignored_symbolics(reference)
        model.failures += pitfalls.missed_opset(route)
        if isinstance(shipped := route.shipped(), OnnxCandidate):
            model.failures += self._crossed_names(shipped.model.graph, reference)
            if traits_of(self._program).noisy:  # A node with few elements gives few draws.
                file, host = OnnxFile(shipped.path, shipped.model), shipped.host
                model.failures += wrong_random_ops(PieceRunner(file, host.worker, host.timeout))
            # With no file of the user's, the one that was checked has its weights outside anyway.
            is_inside = not route.exporter.settings.get("external_data", True)
            own = (
                each for each in shipped.readable[1] if not (is_inside and each == EXTERNAL_DATA)
            )
            model.failures += map(pitfalls.unreadable, own)

    def _crossed_names(self, graph: ir.Graph, reference: ModuleReference) -> Iterator[Failure]:
        """Only names that the user gave can be crossed."""
        settings, names = self._route.exporter.settings, reference.input_names
        if settings.get("input_names"):
            positions = self._program.onnx_inputs(range(len(names)))
            held = dict(zip(map(name_of, graph.inputs), positions, strict=False))
            yield from filter(None, [crossed_names("input", held, names)])
        if settings.get("output_names") and len(graph.outputs) > 1:
            held = {name_of(value): at for at, value in enumerate(graph.outputs)}
            yield from filter(None, [crossed_names("output", held, reference.output_names)])

    def _conclude(
        self,
        model: WholeModel | None,
        cases: Cases | None,
        failure: ExportFailure | None,
        node_failures: list[Failure],
    ) -> list[Failure]:
        """Enter the whole model's result, and give its failures."""
        record = self._record
        if not self._program.has_weights and self._subject.has_data:
            failed = _lost_values(self._program)
            location = next(iter(failed.finding.suspect_locations), record.origin)
            record.results.append(messages.failed([failed.finding], "model", location=location))
            return [failed]
        if failure and failure.stage == "optimizer" and not self._program.has_weights:
            detail = "onnxscript's optimizer raises without them, unless optimize=False"
            record.bypass_model(Inconclusive(rules.NO_WEIGHTS, detail))
        elif failure:
            failed = _failed_export(failure, node_failures)
            location = next(iter(failed.finding.suspect_locations), record.origin)
            record.results.append(messages.failed([failed.finding], "model", location=location))
            return [failed]
        elif model and cases and (model.failures or not (record.errors or record.input_error)):
            model.enter_result(cases, self._module_error)
            return model.failures
        elif not (record.errors or record.input_error):
            record.bypass_model(Inconclusive(rules.NO_WEIGHTS))
        return []


def _not_caused_by_training(failures: list[Failure]) -> Iterator[Failure]:
    for failure in failures:
        if not any(op_traits.is_in_training(site.call) for site in failure.suspects):
            yield failure


def _lost_values(program: Program) -> Failure:
    """The module has all its weights, so these constants are stand-ins that capture let slip."""
    lost = [node for node, value in program.state.items() if not tensors.has_data(value)]
    lines = dict.fromkeys(source.location_of(user) for node in lost for user in node.users)
    detail = "capture took a computed tensor for a constant, and has no values for it"
    difference = Differs(rules.EXPORT_FAILED, "cannot be exported", detail)
    finding = difference.finding(
        stage="capture",
        probe="example",
        advice=blockers.AVOID_DATA,
        suspect_locations=tuple(filter(None, lines)),
    )
    return Failure(finding, difference)


def _failed_export(failure: ExportFailure, node_failures: list[Failure]) -> Failure:
    missing = [each for each in node_failures if each.difference.rule is rules.UNTRANSLATABLE]
    if not missing:
        fields = {"stage": failure.stage, "party": party_of(failure.stage)}
        return Failure(failure.difference.finding(probe="example", **fields), failure.difference)
    sites = tuple(dict.fromkeys(site for each in missing for site in each.suspects))
    ops = ", ".join(dict.fromkeys(site.call.op for site in sites))
    detail = f"there is no working translation for {ops}"
    difference = Differs(rules.EXPORT_FAILED, "cannot be exported", detail)
    finding = difference.finding(
        stage="translation",
        probe="example",
        party=missing[0].finding.party,
        translation=missing[0].finding.translation,
        explained_by_nodes=True,
        suspects=tuple(site.name for site in sites),
        suspect_locations=tuple(
            filter(None, dict.fromkeys(source.location_of(s.node) for s in sites))
        ),
    )
    return Failure(finding, difference, sites)
