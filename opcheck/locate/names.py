"""Whether a file's inputs and outputs are what their names and their order say."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.judge.case import Judged
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure
from opcheck.models.comparison import Comparison
from opcheck.models.pairing import PairedFile, Pairing, by_name
from opcheck.models.reference import Reference
from opcheck.results import rules

_MOST_EXCHANGES = 24


def crossed_names(side: str, held: Mapping[str, int], names: Sequence[str]) -> Failure | None:
    """``held`` has, for each name of the file, the position of what it really stands for."""
    named = by_name(list(held), names, {}, side)
    crossed = [name for name, at in named.items() if at != held[name]]
    listed = ", ".join(f"{name} holds {names[held[name]] or held[name]}" for name in crossed)
    return _failure(rules.CROSSED_NAMES, f"has crossed {side} names", listed) if crossed else None


def crossed_in_file(comparison: Comparison, model: PairedFile, failed: Judged) -> Failure | None:
    """A failure of its own, if the file is right on that case but for its names."""
    case, pairing, reference = failed.case, model.pairing, comparison.reference
    sides = (
        ("input", pairing.inputs, case.inputs, reference.input_names),
        ("output", pairing.outputs, reference.expected(case), reference.output_names),
    )
    for side, paired, values, names in () if failed.failure else sides:
        for held in itertools.islice(_exchanges(paired, values), _MOST_EXCHANGES):
            in_order = dict(
                sorted(held.items(), key=lambda pair: [*paired.values()].index(pair[1]))
            )
            other = replace(model, pairing=replace(pairing, **{f"{side}s": in_order}))  # type: ignore[arg-type]
            crossed = crossed_names(side, held, names)
            if crossed and comparison.is_cured(failed, model, other, limits.CLEARLY_NEARER_DB):
                return crossed
    return None


def other_interface(pairing: Pairing, reference: Reference, options: Options) -> Iterator[Failure]:
    """Another order, or a missing output, that neither names nor the user's maps show as meant."""
    sides = (
        ("input", pairing.inputs, reference.input_names, options.input_map),
        ("output", pairing.outputs, reference.output_names, options.output_map),
    )
    for side, paired, names, given in sides:
        meant = by_name(list(paired), names, given, side)
        positions = [at for name, at in paired.items() if name not in meant]
        if positions != sorted(positions):
            listed = ", ".join(f"{name} is {names[at] or at}" for name, at in paired.items())
            yield _failure(rules.OTHER_INTERFACE, f"has its {side}s in another order", listed)
        lacking = [name or str(at) for at, name in enumerate(names) if at not in paired.values()]
        if side == "output" and lacking and positions:
            yield _failure(rules.OTHER_INTERFACE, "lacks outputs of the model", ", ".join(lacking))


def _exchanges(paired: Mapping[str, int], values: Sequence[Any]) -> Iterator[dict[str, int]]:
    """Of two, then of three, that have the same shape and dtype."""
    for count in (2, 3):
        for names in itertools.permutations(paired, count):
            is_alike = len({str(tensors.info(values[paired[name]])) for name in names}) == 1
            if is_alike and names[0] == min(names):
                moved = zip(names, (*names[1:], names[0]), strict=True)
                yield {**paired, **{name: paired[other] for name, other in moved}}


def _failure(rule: rules.Rule, symptom: str, detail: str) -> Failure:
    difference = Differs(rule, symptom, detail)
    party = "model" if rule is rules.CROSSED_NAMES else "file"
    fields = {"stage": "file", "probe": "example", "party": party, "advice": rule.help}
    return Failure(difference.finding(**fields), difference)
