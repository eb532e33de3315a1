"""Mending a model whose nodes are each right: the optimizer, the runtime's fusions, its claims."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from opcheck.fx import tensors
from opcheck.inputs.shapes import DynamicAxes
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure
from opcheck.mend import barriers, declared_shapes
from opcheck.mend.builds import Builder
from opcheck.mend.clock import Clock
from opcheck.mend.fewest import fewest
from opcheck.mend.plan import Plan
from opcheck.models.candidates import Host, OnnxCandidate
from opcheck.runtimes.protocol import Optimization

TRIED = (
    "leaving out the optimizer's rules",
    "leaving out the exporter's claims about shapes",
    "keeping the runtime from fusing nodes",
    "no optimizer",
)
_FORGET_SHAPES = "the exporter's claims about shapes"


@dataclass
class FileSearch:
    """For one failure of the whole model, under the plan that showed it."""

    builder: Builder
    plan: Plan
    host: Host
    failure: Failure
    clock: Clock

    def run(self) -> Plan | None:
        """An optimizer's fault is judged without the runtime's fusions, which may hide another."""
        if self.failure.finding.stage == "optimizer":
            return self._without_rules("none") or self._if_right(optimizes=False, level="none")
        return (
            self._if_right(forgets_shapes=True, level="default")
            or self._unfused()
            or self._without_rules("default")
        )

    def _without_rules(self, level: Optimization) -> Plan | None:
        plan, acted = self.plan, {_FORGET_SHAPES: None}

        def without(names: Sequence[str]) -> Plan:
            skipped = plan.skipped_rules | set(names) - {_FORGET_SHAPES}
            forgets = plan.forgets_shapes or _FORGET_SHAPES in names
            return replace(plan, skipped_rules=skipped, forgets_shapes=forgets)

        def works(names: Sequence[str]) -> bool:
            self.clock.step("Looking for the optimizer's wrong rule")
            exporter = self.builder.exporter(without(names))
            model = self.builder.model(exporter)
            acted.update(exporter.rules_that_acted)
            return isinstance(model, ir.Model) and self._is_right(model, level)

        # With some rules gone, others get their turn.
        names: list[str] = []
        while not works(names):
            if len(names) == len(acted):
                return None
            names = sorted(acted, key=lambda name: (not name.startswith("rule "), name))
        found = fewest(names, lambda chosen: chosen == names or works(chosen))
        return without(found) if found else None

    def _if_right(self, level: Optimization, **changes: bool) -> Plan | None:
        self.clock.step("Exporting again")
        plan = replace(self.plan, **changes)  # type: ignore[arg-type]
        model = self.builder.model(self.builder.exporter(plan)) if plan != self.plan else None
        return plan if isinstance(model, ir.Model) and self._is_right(model, level) else None

    def _unfused(self) -> Plan | None:
        model = self.builder.model(self.builder.exporter(self.plan))
        if not isinstance(model, ir.Model):
            return None
        suspected = {site.node.meta.get("stack_trace") for site in self.failure.suspects}
        places = [place for place in barriers.places_in(model) if place not in self.plan.unfused]
        places.sort(key=lambda place: barriers.stack_of(place) not in suspected)

        def works(chosen: Sequence[barriers.Place]) -> bool:
            self.clock.step("Looking for the runtime's wrong fusion")
            barriers.insert(trial := model.clone(), chosen)
            return self._is_right(trial, "default")

        found = fewest(places, works)
        return replace(self.plan, unfused=self.plan.unfused | set(found)) if found else None

    def _is_right(self, model: ir.Model, level: Optimization) -> bool:
        compare: Callable[[OnnxCandidate], object] | None = self.failure.compare
        if compare is None:
            return True
        candidate = self.host.save(model)
        try:
            return not isinstance(compare(candidate.at(level)), Differs)
        finally:
            for path in candidate.path.parent.glob(f"{candidate.path.name}*"):
                with contextlib.suppress(PermissionError):  # Windows keeps a mapped file.
                    path.unlink()


def with_true_shapes(
    builder: Builder, plan: Plan, shipped: OnnxCandidate, axes: DynamicAxes
) -> Plan | None:
    """Runs the file at several sizes, and opens each output axis that is not as declared."""
    example = builder.example() or []
    resized = [axes.resize(example, each) for aims in axes.other_sizes() for each in aims[:2]]
    untrue: set[declared_shapes.OutputAxis] = set()
    for inputs in (example, *resized):
        if not isinstance(outputs := shipped.run(inputs), Differs):
            fed = map(tensors.to_array, shipped.host.program.onnx_inputs(inputs))
            shapes = [each.shape for each in fed], [each.shape for each in outputs]
            declared = [value.shape for value in shipped.model.graph.outputs]
            if any(
                d is not None and len(d) != o.ndim for d, o in zip(declared, outputs, strict=True)
            ):
                return None  # ONNX has no way to leave the rank of an output open.
            untrue.update(declared_shapes.untrue_axes(shipped.model, *shapes))
    changed = replace(plan, open_axes=plan.open_axes | untrue, forgets_shapes=True)
    return changed if changed != plan else None
