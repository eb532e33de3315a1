"""Checking every node of a graph that has no whole model to go with it."""

from collections.abc import Sequence
from typing import Any

from opcheck.checks.nodes.activations import walk
from opcheck.checks.nodes.examination import NodeExamination
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.nodes.synthetic import MadeUpProbes
from opcheck.checks.nodes.verdicts import Verdicts
from opcheck.checks.record import RunRecord
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.inputs.program_axes import DynamicAxes
from opcheck.inputs.symbols import Sizes
from opcheck.judge.case import Case


def check_program(
    program: Program,
    inputs: Sequence[Any] | None,
    runner: NodeRunner,
    record: RunRecord,
    *,
    only: Sequence[Site] | None = None,
    other_sizes: Sequence[Sizes] = (),
    empty_sizes: Sequence[Sizes] = (),
) -> Verdicts:
    """Runs the probes of the runner's options. The record gets opcheck's own errors alone."""
    nodes = NodeExamination(program, runner, record, only)
    nodes.find_untranslatable()
    if inputs is not None and "example" in runner.options.probes:
        walk(nodes, Case("example", [inputs], "real"))
    MadeUpProbes(nodes, DynamicAxes(program, {})).run(other_sizes, empty_sizes)
    return Verdicts(nodes, record.origin)
