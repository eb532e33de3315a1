"""For a model whose nodes are each right: the optimizer, the runtime's fusions, untrue claims."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from opcheck.exporter import optimizer_rules
from opcheck.fx import tensors
from opcheck.judge.outcome import Differs, Match
from opcheck.locate.failure import Failure
from opcheck.mend import barriers, declared_shapes
from opcheck.mend.build import Build, Refusal
from opcheck.mend.fewest import fewest
from opcheck.mend.plan import Plan
from opcheck.mend.trial import Trial
from opcheck.models.candidates import OnnxCandidate
from opcheck.models.dynamo import DynamoRoute
from opcheck.results import rules
from opcheck.runtimes.protocol import Optimization

_WITHOUT_SHAPES = "written without the exporter's claims about its inner shapes"
_WITHOUT_OPTIMIZER = "exported without onnxscript's optimizer"
_STAYS = "the failure stays"


def fewer_optimizations(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    finding, build = failure.finding, trial.build
    if failure.op or not trial.export or finding.stage in ("capture", "decomposition"):
        return
    if finding.rule_id == rules.RANDOMNESS_LOST.id:
        return
    if not (finding.rule_id == rules.EXPORT_FAILED.id or (failure.case and failure.compare)):
        return
    if finding.stage == "optimizer":
        # Judged without the runtime's fusions, which may hide another fault.
        search = _RuleSearch(failure, trial, "none")
        yield search.without_rules()
        snippet = "torch.onnx.export(..., optimize=False)"
        yield search.if_right(build.planned(_WITHOUT_OPTIMIZER, snippet, optimizes=False))
    else:
        search = _RuleSearch(failure, trial, "default")
        yield search.if_right(build.planned(_WITHOUT_SHAPES, forgets_shapes=True))
        yield search.unfused()
        yield search.without_rules()


def true_shapes(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    """Runs the file at several sizes, and opens each output axis that is not as declared."""
    if failure.finding.rule_id != rules.UNTRUE_SHAPE.id or not trial.export:
        return
    route, axes = trial.export.checked.route, trial.export.checked.axes
    assert route and axes
    if not isinstance(shipped := route.shipped(), OnnxCandidate):
        return
    example = trial.export.builder.example() or []
    resized = [axes.resize(example, each) for aims in axes.other_sizes() for each in aims[:2]]
    untrue: set[declared_shapes.OutputAxis] = set()
    declared = [value.shape for value in shipped.model.graph.outputs]
    for inputs in (example, *resized):
        if isinstance(outputs := shipped.run(inputs), Differs):
            continue
        if any(d is not None and len(d) != o.ndim for d, o in zip(declared, outputs, strict=True)):
            yield Refusal("declared with dynamic sizes", "ONNX cannot leave an output's rank open")
            return
        fed = map(tensors.to_array, route.program.onnx_inputs(inputs))
        shapes = [each.shape for each in fed], [each.shape for each in outputs]
        untrue.update(declared_shapes.untrue_axes(shipped.model, *shapes))
    listed = ", ".join(f"axis {axis} of output {output}" for output, axis in sorted(untrue))
    done = f"declared with a dynamic size for {listed}" if untrue else _WITHOUT_SHAPES
    opened = trial.build.plan.open_axes | untrue
    yield trial.build.planned(done, open_axes=opened, forgets_shapes=True)


class _RuleSearch:
    """Tries a plan on the failure's own case, which is far cheaper than a check."""

    def __init__(self, failure: Failure, trial: Trial, level: Optimization) -> None:
        assert trial.export and isinstance(trial.export.checked.route, DynamoRoute)
        self._failure, self._level, self._host = failure, level, trial.export.checked.route.host
        self._build, self._builder, self._tools = trial.build, trial.export.builder, trial.tools

    def if_right(self, build: Build) -> Build | Refusal:
        self._tools.step("Exporting again")
        is_right = self._is_right(self._builder.model(self._builder.exporter(build.plan)))
        return build if is_right else Refusal(build.means, _STAYS)

    def without_rules(self) -> Build | Refusal:
        build, acted = self._build, {_WITHOUT_SHAPES: None}

        def without(names: Sequence[str]) -> Plan:
            skipped = build.plan.skipped_rules | set(names) - {_WITHOUT_SHAPES}
            forgets = build.plan.forgets_shapes or _WITHOUT_SHAPES in names
            return replace(build.plan, skipped_rules=skipped, forgets_shapes=forgets)

        def works(names: Sequence[str]) -> bool:
            self._tools.step("Looking for the optimizer's wrong rule")
            exporter = self._builder.exporter(without(names))
            model = self._builder.model(exporter)
            acted.update(exporter.rules_that_acted)
            return self._is_right(model)

        # With some rules gone, others get their turn.
        names: list[str] = []
        while not (helps := works(names)) and len(names) < len(acted):
            names = sorted(acted, key=lambda name: (not name.startswith("rule "), name))
        if not (helps and (found := fewest(names, lambda some: some == names or works(some)))):
            return Refusal("optimized without onnxscript's rules", _STAYS)
        plan = without(found)
        if _WITHOUT_SHAPES in found:
            build = build.changed(_WITHOUT_SHAPES, plan=plan)
        if left_out := " and ".join(sorted(set(found) - {_WITHOUT_SHAPES})):
            snippet = optimizer_rules.snippet_for(plan.skipped_rules)
            build = build.changed(f"optimized without onnxscript's {left_out}", snippet, plan=plan)
        return build

    def unfused(self) -> Build | Refusal:
        plan, refusal = self._build.plan, Refusal("kept from the runtime's fusions", _STAYS)
        model = self._builder.model(self._builder.exporter(plan))
        if not isinstance(model, ir.Model):
            return refusal
        suspected = {site.node.meta.get("stack_trace") for site in self._failure.suspects}
        places = [place for place in barriers.places_in(model) if place not in plan.unfused]
        places.sort(key=lambda place: place[1] not in suspected)

        def works(chosen: Sequence[barriers.Place]) -> bool:
            self._tools.step("Looking for the runtime's wrong fusion")
            barriers.insert(barred := model.clone(), chosen)
            return self._is_right(barred)

        if not (found := fewest(places, works)):
            return refusal
        ops = " and ".join(sorted({op for op, _ in found}))
        done = f"given a node that changes no value after {ops}, to stop the runtime's fusion"
        return self._build.planned(done, unfused=plan.unfused | set(found))

    def _is_right(self, model: object) -> bool:
        if not isinstance(model, ir.Model) or self._failure.compare is None:
            return isinstance(model, ir.Model)
        candidate = self._host.save(model)
        try:
            return isinstance(self._failure.compare(candidate.at(self._level)), Match)
        finally:
            for path in candidate.path.parent.glob(f"{candidate.path.name}*"):
                with contextlib.suppress(PermissionError):  # Windows keeps a mapped file.
                    path.unlink()
