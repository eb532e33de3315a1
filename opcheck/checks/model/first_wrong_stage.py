"""After a whole-model mismatch: rerun the exporter's steps, and name the first wrong one."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opcheck.checks.cases import InputSet
from opcheck.checks.model import bisect
from opcheck.checks.nodes import blame
from opcheck.checks.nodes.activations import Walker
from opcheck.checks.nodes.observations import Ledger
from opcheck.checks.nodes.verdicts import REFUSALS
from opcheck.checks.oracle import Reference
from opcheck.exporter.steps import Exporter
from opcheck.fx import tensors
from opcheck.fx.call import fits
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.judge.compare import Difference
from opcheck.judge.model import OutputJudge, Precision
from opcheck.results import rules
from opcheck.routes.candidates import ModelRunner, SavedModel, removed_afterwards
from opcheck.runtimes.protocol import Optimization, RuntimeFailure
from opcheck.support.errors import root_cause

Problem = Difference | RuntimeFailure


@dataclass(frozen=True)
class Diagnosis:
    stage: str
    evidence: str
    find_suspects: Callable[[], Sequence[Site]] = list
    """Put off, because it is slow and only a stage's first mismatch needs it."""
    workaround: str = ""
    explained_by_nodes: bool = False


@dataclass
class Ladder:
    reference: Reference
    program: Program
    runtime_settings: Mapping[str, str]
    exporter: Exporter
    shipped: SavedModel
    runner: ModelRunner
    walker: Walker
    ledger: Ledger
    capture: Callable[[], Any]

    def diagnose(self, case: InputSet, judge: OutputJudge, problem: Problem) -> Diagnosis:
        output = problem.output if isinstance(problem, Difference) else None
        return (
            self._fixed_input(case)
            or self._before_onnx(case, judge)
            or self._failing_nodes(case, output)
            or self._after_translation(case, judge, output)
        )

    def precision(self, output: int | None) -> Precision:
        return Precision(self.program.sites_behind_output(output), self.runtime_settings)

    @cached_property
    def captured(self) -> Program:
        return Program(self.capture())

    def _fixed_input(self, case: InputSet) -> Diagnosis | None:
        for node, value in zip(self.program.inputs, case.inputs, strict=True):
            if not fits(recorded := node.meta.get("val"), value):
                return Diagnosis(
                    "capture",
                    f"The export fixed the input {node.name} as {tensors.info(recorded)}, but the"
                    f" model also takes {tensors.info(value)}.",
                )
        return None

    def _before_onnx(self, case: InputSet, judge: OutputJudge) -> Diagnosis | None:
        """The decomposed graph is at hand, so capture again only if that one is wrong."""
        decomposed_output = _wrong_output(self.program, case, judge)
        if decomposed_output is None:
            return None
        captured_output = _wrong_output(self.captured, case, judge)

        def suspects() -> list[Site]:
            trace = bisect.Trace(self.precision(decomposed_output))
            if captured_output is None:
                self.captured.run(case.inputs, trace.evaluate)
            else:
                with contextlib.suppress(Exception), trace:
                    self.reference.run(case.inputs)
            return bisect.in_graph(self.program, case.inputs, decomposed_output, trace)

        if captured_output is None:
            evidence = "The captured graph is right in PyTorch, and the decomposed one is wrong."
            return Diagnosis("decomposition", evidence, suspects)
        evidence = "The graph that torch.export captured differs from the module, in PyTorch."
        if case.splits_repeat:
            evidence += " The example passes one tensor twice, so the graph reads only one of them."
        return Diagnosis("capture", evidence, suspects)

    def _failing_nodes(self, case: InputSet, output: int | None) -> Diagnosis | None:
        failed: Any = self.program.sites
        if case.probe not in ("example", "user") or case.splits_repeat:  # Else walked already.
            failed = set(self.walker.walk(case.inputs, case.probe, case.trigger, case.may_overflow))
        behind = self.program.sites_behind_output(output)
        culprits = {
            site: finding
            for site in self.program.sites
            if site in behind and site in failed
            for finding in self.ledger.records[site].findings
            if finding.probe == case.probe and finding.rule_id != rules.IMPRECISE_KERNEL.id
            # A model that gave outputs has had such a node folded into a constant.
            if output is None
            or finding.rule_id not in REFUSALS
            or site.node in self.program.varying
        }
        sites = [s for s in culprits if not _holds_any(s, culprits)]
        if not sites:
            return None
        count = (
            f"{len(sites)} failing nodes explain" if len(sites) > 1 else "A failing node explains"
        )
        return Diagnosis(culprits[sites[0]].stage, f"{count} it.", lambda: sites, "", True)

    def _after_translation(
        self, case: InputSet, judge: OutputJudge, output: int | None
    ) -> Diagnosis:
        def is_right(saved: SavedModel, optimization: Optimization) -> bool:
            actual = self.runner.run(saved, case.inputs, optimization)
            return not isinstance(actual, RuntimeFailure) and judge.judge(actual) is None

        def suspects(saved: SavedModel, level: Optimization) -> Callable[[], list[Site]]:
            precision = self.precision(output)
            return lambda: bisect.in_runtime(
                self.program, case.inputs, output, saved.onnx, self.runner, level, precision
            )

        if self.shipped.onnx is None:
            evidence = "Each node is right alone, so the fault is in how OpenVINO joins them."
            return Diagnosis("runtime-optimizer", evidence, suspects(self.shipped, "default"))

        lower_levels = self.runner.worker.describe().lower_optimizations
        if lower_levels and is_right(self.shipped, "none"):
            workaround = next(
                how
                for level, how in lower_levels.items()
                if level == "none" or is_right(self.shipped, level)
            )
            evidence = "The model is right with the runtime's graph optimizations off."
            found = suspects(self.shipped, "default")
            return Diagnosis("runtime-optimizer", evidence, found, workaround)

        try:
            plain = self._unoptimized
        except Exception as error:
            why = f"translating it again raises {root_cause(error)}"
            return Diagnosis("translation", blame.undecided(why).evidence)
        if is_right(plain, "none"):
            workaround = "optimize=False" if is_right(plain, "default") else ""
            evidence = "The model is right before onnxscript's optimizer, and wrong after it."
            return Diagnosis("optimizer", evidence, suspects(self.shipped, "none"), workaround)
        unconverted = self.exporter.translate(self.program.exported)
        with removed_afterwards(self.runner.save(unconverted)) as raw:
            if unconverted.opset_imports.get("") != self.exporter.opset and is_right(raw, "none"):
                evidence = (
                    f"The model is right until its conversion to opset {self.exporter.opset}."
                )
                return Diagnosis("optimizer", evidence, suspects(plain, "none"))

        second = self.runner.run(plain, case.inputs, "none", "reference", blame.REFERENCE_SECONDS)
        if isinstance(second, RuntimeFailure):
            verdict = blame.undecided("the reference evaluator cannot run the model")
        else:
            verdict = blame.WRONG_TOO if judge.judge(second) else blame.SIDES_WITH_PYTORCH
        evidence = f"The unoptimized model is wrong, though no single node is. {verdict.evidence}"
        return Diagnosis(verdict.stage, evidence, suspects(plain, "none"))

    @cached_property
    def _unoptimized(self) -> SavedModel:
        """What ``optimize=False`` would give."""
        exporter = self.exporter
        return self.runner.save(exporter.convert(exporter.translate(self.program.exported)))


def _wrong_output(program: Program, case: InputSet, judge: OutputJudge) -> int | None:
    try:
        outputs = program.run(case.inputs, bisect.without_assertions)
    except Exception:
        return 0
    difference = judge.judge_eager(outputs)
    return difference.output if difference else None


def _holds_any(site: Site, sites: Any) -> bool:
    return any(inner in sites for graph in site.subgraphs for inner in graph.all_sites())
