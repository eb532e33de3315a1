"""Node results for the parts of a model that were rescued, and how much of it they are."""

from collections.abc import Iterable

import torch
from msgspec.structs import replace

from opcheck.checks.blocked.rescue import CapturedModule, Rescue
from opcheck.checks.nodes.program import check_program
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.pipeline import Checked
from opcheck.checks.record import RunRecord
from opcheck.fx import source
from opcheck.fx.describe import describe_program
from opcheck.fx.program import Program
from opcheck.inputs.program_axes import DynamicAxes
from opcheck.models.by_module import ModuleCall
from opcheck.results import messages, rules
from opcheck.results.records import GraphNode


def check_part(
    part: CapturedModule, runner: NodeRunner, record: RunRecord, checked: Checked
) -> None:
    program, prefix = Program(part.program), f"{part.call.name}:" if part.call.name else ""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        verdicts = check_program(program, part.call.inputs, runner, record)
    record.results += [verdicts.result(site, prefix + site.name) for site in program.sites]
    record.graph += tuple(_renamed(node, prefix) for node in describe_program(program))
    checked.failures += [each for site in program.sites for each in verdicts.failures(site)]
    if checked.nodes is None:  # Only the first part can have dynamic sizes.
        checked.nodes, checked.axes = verdicts.nodes, DynamicAxes(program, {})


def note_what_was_missed(rescue: Rescue, record: RunRecord) -> None:
    missed = [
        (call.name, type(call.module).__name__, source.definition_of(call.module.forward))
        for call in rescue.missed
    ]
    missed += [("", "call", line) for line in sorted(rescue.missed_lines, key=str)]
    for number, (module, op, line) in enumerate(missed):
        fields = {"node": f"{module or 'model'}:missed_{number}", "op": op, "module": module}
        location = source.own_line(filter(None, [line])) or record.origin
        record.results.append(
            messages.bypassed(rules.NOT_CAPTURED, "node", location=location, **fields)
        )

    root = rescue.run.root
    reached = _ops(rescue.reached)
    repeated = _ops(
        {each for call in root.walk() if call.repeats for each in call.walk()} - rescue.reached
    )
    text = (
        f"The export stops, so the nodes come from a capture of opcheck's own, along the example's"
        f" path. It reached {reached:,} of the model's {root.ops:,} torch calls"
        f" ({reached / max(root.ops, 1):.0%})."
    )
    if repeated:
        text += f" Another {repeated:,} are in layers that repeat others, and were not tried again."
    record.caveats.append(text)


def _ops(calls: Iterable[ModuleCall]) -> int:
    return sum(call.own_ops for call in calls)


def _renamed(node: GraphNode, prefix: str) -> GraphNode:
    return replace(
        node,
        name=prefix + node.name,
        inputs=tuple(prefix + name for name in node.inputs),
        subgraph=node.subgraph and prefix + node.subgraph,
    )
