"""The values inside a run of a graph."""

import contextlib
from collections.abc import Sequence
from typing import Any

from opcheck.fx.call import is_assertion
from opcheck.fx.graph import Evaluate, Site, run_call
from opcheck.fx.program import Program


def without_assertions(site: Site, values: list[Any]) -> Any:
    """Evaluate a captured graph as the exporter will: without the guards that torch inferred."""
    return None if is_assertion(site.call.op) else run_call(site.call, values, without_assertions)


class _Finished(Exception):
    pass


def values_at(
    program: Program,
    inputs: Sequence[Any],
    nodes: Sequence[Any],
    evaluate: Evaluate = without_assertions,
) -> list[Any]:
    """What eager PyTorch computes for these nodes of the main graph."""
    found = {**program.state, **dict(zip(program.inputs, inputs, strict=True))}
    producers = {program.graph.site_of(node) for node in nodes} - {None}

    def until_found(site: Site, values: list[Any]) -> Any:
        if not producers:
            raise _Finished
        output = None if is_assertion(site.call.op) else evaluate(site, values)
        if site in producers:
            producers.remove(site)
            found[site.node] = output
        return output

    with contextlib.suppress(_Finished):
        program.run(inputs, until_found)
    return [found[node] if node in found else found[node.args[0]][node.args[1]] for node in nodes]
