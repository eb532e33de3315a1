"""All checks of one graph on one runtime, in order."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from opcheck.checks.cases import Case, Cases
from opcheck.checks.explain import explain
from opcheck.checks.model import pitfalls
from opcheck.checks.model.sizes import assumption_cases, bound_cases, doubled_cases
from opcheck.checks.model.whole_model import WholeModel
from opcheck.checks.nodes.activations import walk
from opcheck.checks.nodes.examination import Examination
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.nodes.synthetic import MadeUpProbes
from opcheck.checks.nodes.verdicts import Verdicts
from opcheck.checks.oracle import ModuleOracle, Oracle, ProgramOracle
from opcheck.checks.record import RunRecord
from opcheck.fx import source, tensors
from opcheck.fx.describe import describe_program
from opcheck.fx.program import Program
from opcheck.inputs import edge
from opcheck.inputs.shapes import DynamicAxes
from opcheck.inputs.symbols import Sizes
from opcheck.isolation.snapshot import Pristine
from opcheck.judge import op_traits
from opcheck.judge.outcome import Differs, Inconclusive
from opcheck.locate import blockers
from opcheck.locate.failure import Failure, party_of
from opcheck.models.module_runs import Rejected
from opcheck.models.route import ExportFailure, Route
from opcheck.models.subject import Subject
from opcheck.results import messages, rules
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
    nodes: Examination | None = None
    axes: DynamicAxes | None = None
    failures: list[Failure] = field(default_factory=list)
    """Those of each failing node, then those of the whole model."""


def check_export(
    subject: Subject,
    route: Route,
    worker: Worker,
    record: RunRecord,
    progress: OnProgress = no_progress,
    pristine: Pristine | None = None,
    *,
    made_up_inputs: bool = True,
    explains: bool = True,
) -> Checked:
    """Run this under ``torch.no_grad()``, apart from the user's process.

    The nodes come first, since the export may still be running. ``pristine`` holds the module as
    it was before the export. Without ``explains``, no time goes on exact lines or size patterns.
    """
    pipeline = _Pipeline(subject, route, worker, record, progress, made_up_inputs)
    return pipeline.run(pristine, explains and made_up_inputs)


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
        self._nodes = Examination(self._program, NodeRunner(route, worker, record.options), record)
        self._axes = DynamicAxes(self._program, subject.declared_dims)
        self._module_error = ""

    def run(self, pristine: Pristine | None, explains: bool) -> Checked:
        record, nodes = self._record, self._nodes
        record.graph = describe_program(self._program)
        self._progress("Translating nodes", 0, None)
        nodes.find_untranslatable()

        oracle, cases = None, None
        sizes = self._assumed_sizes()
        with record.guard("checking the nodes on real inputs"):
            if oracle := self._oracle(pristine):
                cases, sizes = self._walk_cases(oracle)
        with record.guard("checking the nodes on made-up inputs"):
            if self._made_up_inputs:
                MadeUpProbes(nodes, self._axes, self._progress).run(*sizes)

        model, failure = None, None
        with record.guard("waiting for the export"):
            shipped = self._route.shipped()
            failure = shipped if isinstance(shipped, ExportFailure) else None
            if oracle and cases is not None and not failure:
                model = WholeModel(self._route, oracle, nodes, record)
        in_training = self._subject.is_module and self._subject.model.training
        if model and oracle and cases:
            with record.guard("checking the whole model"):
                self._check_model(model, oracle, cases)
        if explains:
            with record.guard("finding exact lines and sizes"):
                explain(self._subject, nodes, model, self._axes, oracle)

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
        failures += self._conclude(model, oracle, failure, failures)
        return Checked(self._subject, self._route, nodes, self._axes, failures)

    def _oracle(self, pristine: Pristine | None) -> Oracle | None:
        subject, program = self._subject, self._program
        arguments = subject.arguments
        if arguments is None or not program.has_weights or not tensors.has_data(arguments):
            return None
        why = "the module is not kept"
        if subject.is_module and self._made_up_inputs:
            oracle = ModuleOracle(subject.model, arguments, pristine, program.onnx_outputs)
            try:
                oracle.run_example()
            except Rejected as error:
                # Some modules run only while they are exported. Their program still has an answer.
                why, self._module_error = "the module raises", error.text
                why += f" at {error.location}" if error.location else ""
            else:
                return oracle
        elif subject.is_module:
            why = "the module cannot be run apart from your process"
        self._record.caveats.append(
            f"Capture was not checked: the exported program is the reference, since {why}."
        )
        # An edge program can be run only as plain aten.
        is_given = not subject.is_module and self._record.options.runtime != OPENVINO_FX
        return ProgramOracle(Program(subject.model) if is_given else program, arguments)

    def _walk_cases(self, oracle: Oracle) -> tuple[Iterable[Case], list[list[Sizes]]]:
        """All cases for the whole model, and the other and empty sizes that it accepts."""
        maker = Cases(oracle, self._program, self._axes, self._record.options)
        chosen = [*([maker.example()] if "example" in self._probes else []), *maker.user()]
        others: list[Case] = []
        if self._made_up_inputs and "example" in self._probes:
            others = [*maker.repeats_apart(), *maker.other_values()]
        self._route.expect([case.inputs for case in (*chosen[:_MOST_AHEAD], *others)])
        done, total = itertools.count(1), len(chosen) * len(self._program.sites)
        for case in chosen:
            walk(
                self._nodes,
                case.inputs,
                case.probe,
                case.trigger,
                on_node=lambda: self._progress("Checking nodes", next(done), total),
            )
        if not self._made_up_inputs:
            return chosen, [[], []]

        self._progress("Running the model on other inputs", 0, None)
        resized = maker.resized("shapes", self._axes.other_sizes() * ("shapes" in self._probes))
        emptied = maker.resized("edge", self._axes.empty_sizes() * ("edge" in self._probes))
        bounds: list[Case] = []
        if "shapes" in self._probes:
            bounds += bound_cases(maker, self._axes, self._program)
            bounds += doubled_cases(maker, self._axes, [*resized, *bounds])
            bounds += assumption_cases(maker, self._axes, self._program, [*resized, *bounds])
        self._record.caveats += maker.caveats
        cases: Iterable[Case] = [*chosen, *others, *resized, *bounds]
        if "edge" in self._probes:
            cases = itertools.chain(cases, maker.edge_values(edge.edge_classes()), emptied)
        elif "example" in self._probes and any(
            edge.guards_against_zero(site.call) for site in self._program.sites
        ):
            cases = itertools.chain(cases, maker.edge_values(edge.ZEROS))
        return cases, [[case.sizes for case in each if case.sizes] for each in (resized, emptied)]

    def _assumed_sizes(self) -> list[list[Sizes]]:
        """Without weights, there is no module to ask which sizes it accepts."""
        aims = self._axes.other_sizes(), self._axes.empty_sizes()
        return [[candidates[0] for candidates in each if candidates] for each in aims]

    def _check_model(self, model: WholeModel, oracle: Oracle, cases: Iterable[Case]) -> None:
        self._progress("Comparing the whole model", 0, None)
        model.check(cases)
        self._record.caveats += model.caveats()
        if isinstance(oracle, ProgramOracle):
            why = "the module raises" if self._module_error else "the module is not kept"
            model.remarks[f"The exported program is the reference, since {why}"] = None
        if untried := self._axes.untried_bounds():
            remark = f"The export assumes {untried}. Larger sizes cost too much to try."
            model.remarks = {remark: None, **model.remarks}
        if isinstance(oracle, ModuleOracle):
            is_wrong = any(each.finding.level == "error" for each in model.failures)
            if in_training := pitfalls.training_mode(oracle, self._program, is_wrong):
                model.failures = [in_training, *_not_caused_by_training(model.failures)]
            else:
                model.failures += pitfalls.module_pitfalls(oracle, self._route)
        model.failures += pitfalls.missed_opset(self._route)

    def _conclude(
        self,
        model: WholeModel | None,
        oracle: Oracle | None,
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
        elif model and (model.failures or (model.verdict == "pass" and not record.errors)):
            record.results.append(model.result(self._module_error))
            return model.failures
        elif not (record.errors or record.input_error):
            if model and model.has_doubts:
                record.results.append(model.result())
            elif oracle:
                detail = "the chosen probes have none for the whole model"
                record.bypass_model(Inconclusive(rules.NO_VALID_INPUTS, detail))
            else:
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
