"""How a model with state did, in words and as a chart."""

import math
from typing import NamedTuple

from opcheck.reporting.summary import counted
from opcheck.results.steps import Steps

_LEAST_FOR_A_TREND = 8
_DECADES = range(-8, 2)
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 630, 10, 170


class ChartPoint(NamedTuple):
    step: int
    error: float
    x: float
    y: float


def answer(steps: Steps) -> str:
    run = f"{counted(steps.count, 'step')} {steps.trigger}".strip()
    if steps.first_wrong is None:
        return f"Run for {run}, and none is wrong."
    return f"Run for {run}. The first wrong one is step {steps.first_wrong}, counting from 0."


def details(steps: Steps) -> list[str]:
    pairs = [f"{output} -> {given}" for output, given in steps.state.items()]
    words = [f"State: {', '.join(pairs[:2])}{f' and {len(pairs) - 2} more' if pairs[2:] else ''}."]
    if steps.errors:
        trend = ", and keeps growing" if steps.grows else ", and stays bounded"
        trend *= len(steps.errors) >= _LEAST_FOR_A_TREND
        words[0] += f" The error reaches {max(map(float, steps.errors)):.2g}{trend}."
    if steps.top_token_agreement is not None:
        share, kl = math.floor(steps.top_token_agreement * 1000) / 10, float(steps.kl or 0)
        words.append(f"The top token is the same in {share:g}% of the steps. The KL is {kl:.2g}.")
    if len(steps.texts) == 3:
        labels = "The texts part after", "  the model writes", "  the file writes "
        words += (f"{label} {text!r}" for label, text in zip(labels, steps.texts, strict=True))
    return words


def points(steps: Steps) -> list[ChartPoint]:
    """On a scale of decades."""
    width = (_RIGHT - _LEFT) / max(1, steps.count - 1)
    errors = enumerate(map(float, steps.errors), steps.count - len(steps.errors))
    return [
        ChartPoint(at, error, round(_LEFT + at * width, 1), _height(error)) for at, error in errors
    ]


def gridlines() -> dict[str, float]:
    return {f"1e{power}" if power else "1": _height(10.0**power) for power in _DECADES[::2]}


def _height(error: float) -> float:
    lowest, highest = _DECADES[0], _DECADES[-1]
    power = math.log10(max(error, 10.0**lowest)) if error < 10.0**highest else highest
    return round(_BOTTOM - (_BOTTOM - _TOP) * (power - lowest) / (highest - lowest), 1)
