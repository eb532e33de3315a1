"""At which sizes of one dimension a model works, found by trying a few."""

import math
from collections.abc import Callable, Iterable

from opcheck.results.cures import SizePattern

Works = Callable[[int], bool | None]
"""Whether the export is right at a size. None where the size cannot be tried, or tells nothing."""

_STEPS = (1, 2, -1, 4, 8, 16, 32, 3, -2, 64, 5, 6, 7)
_MOST_EXCEPTIONS = 2
_MOST_NEIGHBOURS = 8
_SHOWN = 5


def find_pattern(name: str, example: int, failing: int, works: Works) -> SizePattern:
    """The export is right at ``example``, and wrong at ``failing``.

    The condition is one that every size that was tried agrees with.
    """
    trials = _Trials(works, {example: True, failing: False})
    trials.run([example + step for step in _STEPS])
    trials.run([2 * example, example // 2, failing + 1, failing - 1, 2 * failing + 1, 1, 2])
    condition = _condition(name, example, trials)
    return SizePattern(
        dimension=name,
        condition=condition,
        passing=_telling(trials.passing, trials.failing, example),
        failing=_telling(trials.failing, trials.passing, example),
    )


class _Trials:
    def __init__(self, works: Works, known: dict[int, bool | None]) -> None:
        self._works = works
        self._known = known

    def __call__(self, size: int) -> bool | None:
        if size not in self._known:
            # A size of 0 is a matter of its own, which only a declared bound brings up.
            self._known[size] = self._works(size) if size > 0 else None
        return self._known[size]

    def run(self, sizes: Iterable[int]) -> None:
        for size in sizes:
            self(size)

    @property
    def passing(self) -> list[int]:
        return sorted(size for size, works in self._known.items() if works)

    @property
    def failing(self) -> list[int]:
        return sorted(size for size, works in self._known.items() if works is False)


def _condition(name: str, example: int, trials: _Trials) -> str:
    if len(trials.passing) == 1:
        # Two failing sizes do not show that all others fail, unless the model has no others.
        return f"when {name} is {example}" if len(trials.failing) > _MOST_EXCEPTIONS else ""
    step = _period(example, trials)
    _find_edge(trials, step, 1)
    _find_edge(trials, step, -1)
    passing, failing = trials.passing, trials.failing
    step = math.gcd(*(size - example for size in passing))
    in_step = [size for size in failing if (size - example) % step == 0]
    exceptions = [size for size in in_step if passing[0] < size < passing[-1]]
    if len(exceptions) > _MOST_EXCEPTIONS or (exceptions and len(failing) > _MOST_EXCEPTIONS + 1):
        return _repeating(name, trials)

    bounds = name
    if in_step and in_step[-1] > passing[-1]:
        bounds = f"{bounds} <= {passing[-1]}"
    if in_step and in_step[0] < passing[0]:
        bounds = f"{name} >= {passing[0]}" if bounds == name else f"{passing[0]} <= {bounds}"
    clauses = [f"for {bounds}"] if bounds != name else []
    if len(in_step) < len(failing):
        clauses.append(f"when {name} {_remainder(example % step, step)}")
    if exceptions:
        clauses.append(f"when {name} is not {' or '.join(map(str, exceptions))}")
    return " and ".join(clauses)


def _period(example: int, trials: _Trials) -> int:
    """The distance between passing sizes, once no fraction of it is seen to pass too."""
    while True:
        step = math.gcd(*(size - example for size in trials.passing))
        fractions = [step // n for n in range(2, min(step, 13) + 1) if step % n == 0]
        if not any(trials(example + fraction) for fraction in fractions):
            return step


def _find_edge(trials: _Trials, step: int, direction: int) -> None:
    """Bisect between the last passing size in a direction and the failing size beyond it."""
    good = trials.passing[-1 if direction > 0 else 0]
    beyond = [direction * (size - good) for size in trials.failing if (size - good) % step == 0]
    low, high = 0, min((distance // step for distance in beyond if distance > 0), default=0)
    while high - low > 1:
        middle = (low + high) // 2
        # The model itself may refuse some sizes.
        near = range(middle, min(high, middle + _MOST_NEIGHBOURS))
        tried = next((n for n in near if trials(good + direction * step * n) is not None), None)
        if tried is not None and trials(good + direction * step * tried):
            low = tried
        else:
            high = middle if tried is None else tried


def _repeating(name: str, trials: _Trials) -> str:
    """Where it is the failing sizes that come at a fixed distance."""
    first = trials.failing[0]
    step = math.gcd(*(size - first for size in trials.failing))
    trials.run([first + step, first + 2 * step, trials.failing[-1] + step])
    if any((size - first) % step == 0 for size in trials.passing):
        return ""
    if first % step == 0:
        return f"when {name} is not a multiple of {step}"
    return f"when {name} % {step} is not {first % step}"


def _remainder(remainder: int, step: int) -> str:
    if step == 2:
        return "is odd" if remainder else "is even"
    return f"% {step} is {remainder}" if remainder else f"is a multiple of {step}"


def _telling(sizes: list[int], others: list[int], near: int) -> tuple[int, ...]:
    """The few that lie nearest to a size with the other outcome."""
    ranked = sorted(
        sizes, key=lambda size: (min(abs(size - other) for other in others), abs(size - near))
    )
    return tuple(sorted(ranked[:_SHOWN]))
