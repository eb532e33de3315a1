"""Candidate scripts for a failing node, the most useful first."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcheck.checks.nodes.observations import Evidence
from opcheck.checks.nodes.runner import Bench, Outcome, Trial
from opcheck.exporter.steps import Exporter
from opcheck.fx.call import Call
from opcheck.fx.graph import run_call
from opcheck.probes.materialized import Materializer
from opcheck.probes.symbols import Sizes
from opcheck.repro import script as scripts
from opcheck.repro import shrink
from opcheck.repro.inline_source import NotStandalone
from opcheck.repro.script import Name, Script

_MADE_UP_DRAWS = 3


def with_made_up_values(
    bench: Bench, evidence: Evidence, materializer: Materializer, sizes: Sizes
) -> Evidence:
    """The same failure without the model's own tensors, if made-up ones of their sizes show it."""
    trial = evidence.trial
    concrete = replace(trial.call, inputs=tuple(trial.values))
    if evidence.made_up or concrete.is_control_flow or materializer.may_crash_eager(concrete):
        return evidence
    for draw in range(_MADE_UP_DRAWS):
        with contextlib.suppress(Exception):
            values = materializer.draw(concrete, sizes, draw)
            other = replace(trial, values=values, output=run_call(trial.call, values))
            outcome = bench.attempt(other)
            if (outcome.rule, outcome.slight) == (evidence.outcome.rule, evidence.outcome.slight):
                return Evidence(other, outcome, made_up=True)
    return evidence


def shrunk(bench: Bench, trial: Trial, outcome: Outcome, deadline: float) -> tuple[Trial, Outcome]:
    best = trial, outcome

    def holds(example: shrink.Example) -> bool:
        nonlocal best
        (call,), values = example.calls, example.values
        try:
            output = run_call(call, values)
        except Exception:
            return False
        concrete = replace(call, inputs=tuple(values), output=output)
        smaller = replace(trial, call=concrete, values=values, output=output)
        found = bench.attempt(smaller)
        if (found.rule, found.slight) != (outcome.rule, outcome.slight):
            return False
        best = smaller, found
        return True

    shrink.shrink(shrink.Example([trial.call], trial.values), holds, deadline)
    return best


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
