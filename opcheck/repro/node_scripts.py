"""Candidate scripts for a failing node, the most useful first."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcheck.checks.nodes.examination import NodeExamination
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.exporter.steps import Exporter
from opcheck.fx.call import Call
from opcheck.fx.graph import run_call
from opcheck.inputs.symbols import Sizes
from opcheck.isolation.forking import isolated
from opcheck.judge.node import NodeCase
from opcheck.judge.outcome import Differs
from opcheck.repro import script as scripts
from opcheck.repro import shrink
from opcheck.repro.inline_source import NotStandalone
from opcheck.repro.script import Name, Script

_MADE_UP_DRAWS = 3

Shown = tuple[NodeCase, Differs]


def made_up(
    nodes: NodeExamination, sizes: Sizes, case: NodeCase, difference: Differs
) -> Shown | None:
    """The same failure without the model's own tensors, if made-up ones of their sizes show it."""
    concrete = replace(case.call, inputs=tuple(case.values))
    if concrete.is_control_flow or nodes.materializer.may_crash_eager(concrete):
        return None
    draws = (nodes.materializer.draw(concrete, sizes, draw) for draw in range(_MADE_UP_DRAWS))
    shown = (_recurring(nodes.runner, replace(case, values=each), difference) for each in draws)
    return next(filter(None, shown), None)


def shrunk(runner: NodeRunner, case: NodeCase, difference: Differs, deadline: float) -> Shown:
    best = case, difference

    def holds(example: shrink.Example) -> bool:
        nonlocal best
        smaller = replace(case, call=example.call, values=example.values)
        shown = _recurring(runner, smaller, difference, concrete=True)
        best = shown or best
        return shown is not None

    shrink.shrink(shrink.Example(case.call, case.values), holds, deadline)
    return best


def _recurring(
    runner: NodeRunner, case: NodeCase, difference: Differs, concrete: bool = False
) -> Shown | None:
    """Eager PyTorch may crash on shapes that no model would give the op, so it runs apart."""
    try:
        output = isolated(lambda: run_call(case.call, case.values), runner.options.timeout)
    except Exception:
        return None
    call = replace(case.call, inputs=tuple(case.values), output=output) if concrete else case.call
    outcome = runner.attempt(other := replace(case, call=call, output=output))
    return (
        (other, outcome) if isinstance(outcome, Differs) and difference.is_like(outcome) else None
    )


def static(call: Call, values: Sequence[Any], exporter: Exporter) -> Iterator[Script]:
    """Integer inputs become literals, or, where there is no tensor, come from ``item()``."""
    has_tensor = any(isinstance(value, torch.Tensor) for value in (*values, call.output))
    inputs, arguments = {}, []
    for index, value in enumerate(values):
        if has_tensor and not isinstance(value, torch.Tensor):
            arguments.append(value)
        else:
            inputs[f"x{index}"] = torch.as_tensor(value)
            arguments.append(Name(f"x{index}" if has_tensor else f"x{index}.item()"))
    yield from _script(call, arguments, inputs, exporter, None)


def dynamic(
    call: Call, values: Sequence[Any], example: Sequence[Any], exporter: Exporter
) -> Iterator[Script]:
    inputs = {f"x{index}": value for index, value in enumerate(values)}
    yield from _script(call, list(map(Name, inputs)), inputs, exporter, example)


def _script(
    call: Call,
    arguments: Sequence[Any],
    inputs: dict[str, Any],
    exporter: Exporter,
    example: Sequence[Any] | None,
) -> Iterator[Script]:
    with contextlib.suppress(NotStandalone):
        code = scripts.call_code(call, arguments)
        if call.used is not None:
            body = [f"outputs = {code}", f"return {', '.join(f'outputs[{i}]' for i in call.used)}"]
        elif isinstance(call.output, torch.Tensor | None):
            body = [f"return {code}"]
        else:
            body = [f"return torch.full((), {code})"]
        options = scripts.export_options(exporter, optimize=False)
        custom = {op: each for op, each in exporter.translations.items() if op == call.target}
        yield scripts.from_ops(Script(), body, inputs, options, custom, example=example)
