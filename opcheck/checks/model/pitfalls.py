"""What one call of the model cannot show: state, Python's randomness, modes and the opset."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcheck.checks.oracle import ModuleOracle
from opcheck.fx import source
from opcheck.fx.program import Program
from opcheck.judge import op_traits
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure
from opcheck.models.candidates import OnnxCandidate
from opcheck.models.module_runs import ModuleRunner, Rejected
from opcheck.models.route import Route
from opcheck.results import rules
from opcheck.results.base import Location

_MOST_NAMES = 4


def module_pitfalls(oracle: ModuleOracle, route: Route) -> Iterator[Failure]:
    calls, program = oracle.first_calls, route.program
    if calls.again is not None and _differs(oracle, calls.again):
        yield _second_call_differs(oracle, route)
    has_fast_path = any(isinstance(m, torch.nn.TransformerEncoder) for m in oracle.model.modules())
    is_comparable = has_fast_path and not _is_random(program)
    if is_comparable and _differs(oracle, ModuleRunner.without_gradients):
        yield _warning(rules.FAST_PATH, "differs from the module under torch.no_grad()")
    for name, location in calls.symbolic.items():
        symptom = f"holds the ops of {name}.forward, not those of its symbolic method"
        yield _warning(rules.SYMBOLIC_IGNORED, symptom, places=[location])


def training_mode(oracle: ModuleOracle, program: Program, is_wrong: bool) -> Failure | None:
    """A failure if the model is in training mode, and that changes what it computes."""
    if not oracle.model.training or not _differs(oracle, ModuleRunner.in_eval_mode):
        return None
    places = [source.location_of(s.node) for s in program.sites if op_traits.is_in_training(s.call)]
    level = "error" if is_wrong else "warning"
    symptom = "was exported in training mode, without model.eval()"
    return _warning(rules.TRAINING_MODE, symptom, places=places, level=level)


def missed_opset(route: Route) -> Iterator[Failure]:
    asked, shipped = route.exporter.settings.get("opset_version"), route.shipped()
    opset = shipped.model.opset_imports.get("") if isinstance(shipped, OnnxCandidate) else None
    if asked and opset and opset != asked:
        symptom = f"has opset {opset}, though opset_version is {asked}"
        yield _warning(rules.OPSET_NOT_REACHED, symptom, stage="optimizer", party="onnxscript")


def _second_call_differs(oracle: ModuleOracle, route: Route) -> Failure:
    changed = oracle.first_calls.changed
    stored = [name for name, (kind, _) in changed.items() if kind == "tensor"]
    if stored:
        detail = f"the module changes {_some(stored)}, so only the file's first call is right"
        places = _writes_to(stored, Program(route.capture()), route.program)
        return _warning(rules.STATE_FORGOTTEN, "forgets its state between calls", detail, places)
    cause = _some(list(changed)) or "something outside the module"
    detail = f"the module's answer follows {cause}, and the file keeps the first one"
    return _warning(rules.VALUE_BAKED_IN, "has a changing value baked in as a constant", detail)


def _writes_to(names: list[str], captured: Program, decomposed: Program) -> list[Location | None]:
    holders = [node for node, spec in captured.specs.items() if spec.target in names]
    views = captured.graph.downstream(holders, lambda node: getattr(node.target, "is_view", False))
    nodes = [
        site.node
        for site in captured.sites
        if getattr(getattr(site.call.target, "_schema", None), "is_mutable", False)
        and site.node.args[0] in views
    ]
    assigned = decomposed.exported.graph_signature.buffers_to_mutate
    nodes += [node for node in decomposed.graph.nodes if assigned.get(node.name) in names]
    return list(map(source.location_of, nodes))


def _differs(oracle: ModuleOracle, other: Any) -> bool:
    """``other`` is what another call gave, or the method of ``ModuleRunner`` that makes it."""
    try:
        outputs = oracle.call(other) if callable(other) else other
    except Rejected:
        return False
    judge = OutputJudge(oracle.run_example(), lambda: oracle.noise(oracle.example))
    return isinstance(judge.compare_eager(oracle.select(outputs)), Differs)


def _is_random(program: Program) -> bool:
    return any(op_traits.is_random(site.call) for site in program.sites)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)


def _warning(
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
