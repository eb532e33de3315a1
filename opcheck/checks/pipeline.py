"""All checks of one export on one runtime, in order."""

import itertools
from typing import Any

import torch
from msgspec.structs import replace

from opcheck.checks.cases import InputSets
from opcheck.checks.findings import Findings
from opcheck.checks.model.compare import WholeModel
from opcheck.checks.model.first_wrong_stage import Ladder
from opcheck.checks.nodes.activations import Walker
from opcheck.checks.nodes.observations import Ledger
from opcheck.checks.nodes.runner import Bench
from opcheck.checks.nodes.synthetic import MadeUpProbes
from opcheck.checks.nodes.verdicts import Verdicts
from opcheck.checks.oracle import Reference
from opcheck.config.options import Options
from opcheck.exporter.declared_dims import declared_dims
from opcheck.exporter.steps import split_arguments
from opcheck.fx import source, tensors
from opcheck.fx.describe import describe_program
from opcheck.fx.program import Program
from opcheck.probes.shapes import DynamicAxes
from opcheck.probes.symbols import Sizes
from opcheck.reporting.progress_bar import OnProgress
from opcheck.repro.writer import Reproducer
from opcheck.results import messages, rules
from opcheck.results.records import Finding, Result, Verdict
from opcheck.routes import failed_export
from opcheck.routes.candidates import ModelRunner, SavedModel
from opcheck.routes.subject import Subject
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import InputError, root_cause


def inspect_export(
    subject: Subject,
    options: Options,
    workers: tuple[Worker, Worker],
    progress: OnProgress,
    found: Findings,
) -> None:
    """``workers`` are one for the nodes and one for the whole model, and may be the same."""
    reproducer = Reproducer(subject, options, workers[0], found)
    failure = None
    if options.runtime == OPENVINO_FX:
        failure, decomposed = failed_export.capture_without_onnx(subject)
    elif isinstance(subject.exported, torch.onnx.ONNXProgram):
        decomposed = subject.exported.exported_program
    else:
        failure, decomposed = failed_export.explain(subject)
    if decomposed is None:
        assert failure is not None
        found.results.append(_failed_export(reproducer.for_export(failure), subject))
        return
    with torch.no_grad():
        _Inspection(subject, Program(decomposed), options, workers, progress, found).run(
            failure, reproducer
        )


def _failed_export(finding: Finding, subject: Subject) -> Result:
    location = next(iter(finding.suspect_locations), subject.origin)
    return messages.failed([finding], "model", location=location)


class _Inspection:
    def __init__(
        self,
        subject: Subject,
        program: Program,
        options: Options,
        workers: tuple[Worker, Worker],
        progress: OnProgress,
        found: Findings,
    ) -> None:
        self._subject = subject
        self._program = program
        self._options = options
        self._progress = progress
        self._found = found
        self._model_worker = workers[1]
        self._bench = Bench(subject.exporter, workers[0], options)
        self._shipped = getattr(subject.exported, "model", None) if self._bench.takes_onnx else None
        self._ledger = Ledger(program.sites, self._bench)
        self._walker = Walker(program, self._bench, self._ledger)

        arguments, declared = self._arguments()
        self._axes = DynamicAxes(program, declared)
        self._reference = None
        if arguments is not None and program.has_weights and tensors.has_data(arguments):
            # An edge program can be run only as plain aten.
            saved_for_fx = not self._bench.takes_onnx and not isinstance(
                subject.model, torch.nn.Module
            )
            model = program.exported if saved_for_fx else subject.model
            self._reference = Reference(model, arguments, program)

    def run(self, failure: Finding | None, reproducer: Reproducer) -> None:
        subject, program, ledger, found = self._subject, self._program, self._ledger, self._found
        found.graph = describe_program(program)
        ladder = own_error = None
        try:
            ladder = self._start_ladder()
        except Exception as error:
            own_error = self._own_error(error)
        self._walker.find_untranslatable()
        whole_model = WholeModel(ladder, self._options.tolerance) if ladder else None
        other_sizes = self._assumed_sizes()
        if self._reference:
            sets = InputSets(self._reference, program, self._axes, self._options)
            other_sizes = sets.accepted
            try:
                self._check_activations(sets, whole_model)
            except InputError as error:
                found.input_error = str(error)
            except Exception as error:
                own_error = self._own_error(error)
        made_up = self._check_made_up(other_sizes)

        ran = bool(whole_model and whole_model.ran_example)
        verdict: Verdict = whole_model.result(None).verdict if whole_model else "bypass"
        verdicts = Verdicts(
            program, self._bench, ledger, subject.origin, self._shipped, ran, verdict
        )
        verdicts.discount_unneeded_precision()
        self._progress("Writing reproductions", 0, None)
        reproducer.for_nodes(
            self._bench, ledger, verdicts, made_up.materializer, self._axes.example
        )
        if whole_model and ladder:
            reproducer.for_model(whole_model, ladder)
            found.errors += whole_model.errors
        found.errors += ledger.errors
        found.results += [verdicts.result(site) for site in program.sites]
        if failure and failure.stage == "optimizer" and not program.has_weights:
            detail = "onnxscript's optimizer raises without them, unless optimize=False"
            found.results.append(self._model_bypass(rules.NO_WEIGHTS, detail))
        elif failure:
            found.results.append(_failed_export(self._blame_nodes(failure, reproducer), subject))
        elif own_error and not (whole_model and whole_model.findings):
            found.results.append(self._model_bypass(rules.OWN_ERROR, own_error))
        elif whole_model:
            found.results.append(whole_model.result(subject.origin, self._axes.untried_bounds()))
        else:
            unprobed = (rules.NO_VALID_INPUTS, "the chosen probes have none for the whole model")
            bypass = unprobed if self._reference else (rules.NO_WEIGHTS, "")
            found.results.append(self._model_bypass(*bypass))

    def _own_error(self, error: Exception) -> str:
        cause = root_cause(error)
        self._found.errors.append(f"while checking the whole model: {cause}")
        return cause

    def _model_bypass(self, rule: rules.Rule, detail: str = "") -> Result:
        return messages.bypassed(rule, "model", detail, location=self._subject.origin)

    def _arguments(self) -> tuple[Any, Any]:
        subject = self._subject
        if isinstance(subject.model, torch.nn.Module):
            arguments, dynamic_shapes = subject.exporter.arguments(subject.model, subject.args)
            return arguments, declared_dims(subject.model, arguments, dynamic_shapes)
        given = split_arguments(subject.args, subject.exporter.settings.get("kwargs"))
        return (given if any(given) else subject.model.example_inputs), {}

    def _start_ladder(self) -> Ladder | None:
        """Also has the shipped model loaded while the nodes are checked."""
        subject, options = self._subject, self._options
        wanted = options.inputs or set(options.probes) - {"materialized"}
        export_raised = self._shipped is None and self._bench.takes_onnx
        if export_raised or self._reference is None or not wanted:
            return None
        runner = ModelRunner(self._model_worker, self._program, options.timeout)
        if self._shipped is None:
            saved = runner.save_fx(self._program.outputs)
        elif subject.file:
            saved = SavedModel(subject.file, self._shipped)
        else:
            saved = runner.save(self._shipped)
        if self._model_worker is not self._bench.worker:
            runner.load_in_background(saved)
        return Ladder(
            self._reference,
            self._program,
            self._found.runtime_settings,
            subject.exporter,
            saved,
            runner,
            self._walker,
            self._ledger,
            lambda: subject.exporter.capture(
                subject.model, subject.args, for_onnx=self._bench.takes_onnx
            ),
        )

    def _check_activations(self, sets: InputSets, whole_model: WholeModel | None) -> None:
        probes = self._options.probes
        real = [sets.example()] if "example" in probes else []
        real += sets.user()
        done, total = itertools.count(1), len(real) * len(self._program.sites)

        def on_node() -> None:
            self._progress("Checking nodes", next(done), total)

        for case in real:
            self._walker.walk(case.inputs, case.probe, case.trigger, on_node=on_node)
        self._progress("Comparing the whole model", 0, None)
        cases = itertools.chain(
            real,
            sets.repeats_apart() if "example" in probes else (),
            sets.shapes() if "shapes" in probes else (),
            sets.edge() if "edge" in probes else (),
        )
        if whole_model:
            whole_model.check(cases)
        else:
            # The node probes still need to know which sizes the module accepts.
            for _ in cases:
                pass

    def _assumed_sizes(self) -> dict[str, list[Sizes]]:
        """Without weights, there is no module to ask which sizes it accepts."""
        aims = {"shapes": self._axes.other_sizes(), "edge": self._axes.empty_sizes()}
        return {probe: [each[0] for each in lists if each] for probe, lists in aims.items()}

    def _check_made_up(self, other_sizes: dict[str, list[Sizes]]) -> MadeUpProbes:
        made_up = MadeUpProbes(self._program, self._axes, self._bench, self._ledger, self._progress)
        probes = self._options.probes
        if "materialized" in probes:
            made_up.materialized()
        if "shapes" in probes:
            made_up.shapes(other_sizes["shapes"])
        if "edge" in probes:
            made_up.edge(other_sizes["edge"], self._walker.constants)
        return made_up

    def _blame_nodes(self, failure: Finding, reproducer: Reproducer) -> Finding:
        names = {r.node for r in self._found.results if r.rule_id == rules.UNTRANSLATABLE.id}
        sites = [site for site in self._program.sites if site.name in names]
        if not sites:
            return reproducer.for_export(failure)
        ops = ", ".join(dict.fromkeys(site.call.op for site in sites))
        locations = dict.fromkeys(source.location_of(site.node) for site in sites)
        return replace(
            failure,
            stage="translation",
            summary=f"cannot be exported: there is no working translation for {ops}",
            suspects=tuple(site.name for site in sites),
            suspect_locations=tuple(filter(None, locations)),
        )
