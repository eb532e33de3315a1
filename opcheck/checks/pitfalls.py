"""What one call of the model cannot show: state, Python's randomness, modes and the opset."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcheck.fx import source
from opcheck.fx.program import Program
from opcheck.judge import op_traits
from opcheck.judge.case import Case, Outputs
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure, changed
from opcheck.models.candidates import OnnxCandidate
from opcheck.models.module_reference import ModuleReference
from opcheck.models.module_runs import ModuleRunner, Rejected
from opcheck.models.remembering import lines_that_change
from opcheck.models.route import Route
from opcheck.onnx_graph.formats import Obstacle
from opcheck.results import rules
from opcheck.results.base import Location

_MOST_NAMES = 4


def module_pitfalls(
    reference: ModuleReference, example: Case, others: Sequence[Case], is_random: bool
) -> Iterator[Failure]:
    """What no file can follow. ``others`` are cases with other values."""
    calls = reference.first_calls
    is_changed = calls.again is not None and _differs(reference, example, calls.again)
    for case in others[-1:] if calls.changed and not (is_changed or is_random) else ():
        # What it keeps of the example may show only on other inputs.
        later = reference.call(ModuleRunner.run_each, [example.inputs, case.inputs])[1].outputs
        is_changed = isinstance(later, Differs) or _differs(reference, case, later)
    if is_changed:
        yield _later_call_differs(reference)
    modules = reference.model.modules()
    has_fast_path = any(isinstance(each, torch.nn.TransformerEncoder) for each in modules)
    may_differ = has_fast_path and not is_random
    if may_differ and _call_differs(reference, example, ModuleRunner.without_gradients):
        yield _failure(rules.FAST_PATH, "differs from the module under torch.no_grad()")


def ignored_symbolics(reference: ModuleReference) -> Iterator[Failure]:
    for name, location in reference.first_calls.symbolic.items():
        symptom = f"holds the ops of {name}.forward, not those of its symbolic method"
        yield _failure(rules.SYMBOLIC_IGNORED, symptom, places=[location])


def training_mode(reference: ModuleReference, example: Case, program: Program) -> Failure | None:
    """A failure if the model is in training mode, and that changes what it computes."""
    if not (
        reference.model.training and _call_differs(reference, example, ModuleRunner.in_eval_mode)
    ):
        return None
    places = [source.location_of(s.node) for s in program.sites if op_traits.is_in_training(s.call)]
    symptom = "was exported in training mode, without model.eval()"
    return _failure(rules.TRAINING_MODE, symptom, places=places)


def missed_opset(route: Route) -> Iterator[Failure]:
    asked, shipped = route.exporter.settings.get("opset_version"), route.shipped()
    opset = shipped.model.opset_imports.get("") if isinstance(shipped, OnnxCandidate) else None
    if asked and opset and opset != asked:
        symptom = f"has opset {opset}, though opset_version is {asked}"
        yield _failure(rules.OPSET_NOT_REACHED, symptom, stage="optimizer", party="onnxscript")


def at_its_state(reference: ModuleReference, failure: Failure) -> Failure:
    """A later step has no inputs to place it on, so it gets the lines that write the state."""
    if failure.finding.probe != "steps" or failure.finding.suspect_locations:
        return failure
    places = reference.call(lines_that_change, list(reference.first_calls.changed))
    return changed(failure, suspect_locations=tuple(dict.fromkeys(places))[:_MOST_NAMES])


def _later_call_differs(reference: ModuleReference) -> Failure:
    changed = reference.first_calls.changed
    stored = [name for name, (kind, _) in changed.items() if kind == "tensor"]
    places = reference.call(lines_that_change, stored or list(changed)) if changed else []
    if stored:
        detail = f"the module changes {_some(stored)}, so only the file's first call is right"
        return _failure(rules.STATE_FORGOTTEN, "forgets its state between calls", detail, places)
    cause = _some(list(changed)) or "something outside the module"
    detail = f"the module's answer follows {cause}, and the file keeps the first one"
    symptom = "has a changing value baked in as a constant"
    return _failure(rules.VALUE_BAKED_IN, symptom, detail, places)


def _call_differs(reference: ModuleReference, example: Case, method: Any) -> bool:
    try:
        return _differs(reference, example, reference.call(method))
    except Rejected:
        return False


def _differs(reference: ModuleReference, case: Case, returned: Outputs) -> bool:
    judge = OutputJudge(reference.expected(case), lambda: reference.perturbed(case.inputs))
    return isinstance(judge.compare_eager(reference.select(returned)), Differs)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)


def _failure(
    rule: rules.Rule,
    symptom: str,
    detail: str = "",
    places: Sequence[Location | None] = (),
    **fields: Any,
) -> Failure:
    difference = Differs(rule, symptom, detail)
    locations = tuple(dict.fromkeys(filter(None, places)))[:_MOST_NAMES]
    fields = {"stage": "capture", "party": "model", "suspect_locations": locations, **fields}
    return Failure(difference.finding(probe="example", advice=rule.help, **fields), difference)


def unreadable(obstacle: Obstacle) -> Failure:
    difference = Differs(rules.UNREADABLE, *obstacle)
    advice = "Run opcheck fix with this runtime. All else was checked in a format that it reads."
    finding = difference.finding(stage="runtime", probe="example", party="runtime", advice=advice)
    return Failure(finding, difference)
