"""Outputs of a file that is meant to differ, judged by their signal-to-noise ratio."""

import math
from collections.abc import Collection, Sequence

from torch import Tensor

from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.judge import limits, snr
from opcheck.judge.case import Case, Judged
from opcheck.judge.compare import align
from opcheck.judge.criteria.criterion import BothSides, Criterion, Traits
from opcheck.judge.outcome import Differs, Inconclusive
from opcheck.judge.padding import without_padding
from opcheck.results import rules
from opcheck.results.records import Level

_PADDING = "The signal-to-noise ratios leave out the positions that the mask marks as padding."


class Snr(Criterion):
    def __init__(self, traits: Traits, options: Options) -> None:
        super().__init__(traits, options)
        self.limits = snr.Limits.of(traits.kind, options.min_snr_db)
        self._usual: dict[str, float] = {}
        self._lengths: list[int] = []

    def takes(self, case: Case) -> Collection[int]:
        has_own_limit = self.options.min_snr_db is not None
        return range(len(self.traits.names)) if has_own_limit else self.traits.lossy

    def judge(self, sides: BothSides, outputs: Sequence[int]) -> Judged:
        case = sides.case
        actual = sides.only(outputs)
        if isinstance(expected := align(sides.expected, actual), Differs):
            if expected.rule is rules.WRONG_SHAPE and expected.output in self.traits.ranked:
                detail = (
                    f"the size of output {expected.output} follows a choice that rounding moves"
                )
                return Judged(case, Inconclusive(rules.ILL_CONDITIONED, detail))
            return Judged.of(case, expected)
        every = self.ratios(case, expected, actual)
        ratios = [every[at] for at in outputs]
        levels = {
            at: self._level(case, every[at], expected[at].is_floating_point()) for at in outputs
        }
        worst = min(
            outputs, key=lambda at: (levels[at] != "error", levels[at] == "none", every[at].grade)
        )
        if levels[worst] == "none":
            return Judged(case, ratios=ratios)
        words = _in_words(every[worst], self.limits, levels[worst])
        outcome = Differs(rules.TOO_NOISY, *words, output=worst)
        return Judged(case, outcome, case.level if levels[worst] == "error" else "warning", ratios)

    def observe(self, judged: Judged) -> None:
        self._usual = self._usual or {ratio.name: ratio.grade for ratio in judged.ratios}
        self._lengths = self._lengths or _token_counts(judged.case)

    def _repeats_tokens(self, case: Case) -> bool:
        """A picture that is tiled is still a picture, but a text that is repeated is no text."""
        pairs = zip(_token_counts(case), self._lengths, strict=False)
        return any(now > before for now, before in pairs)

    def ratios(self, case: Case, expected: list[Tensor], actual: list[Tensor]) -> list[snr.Ratio]:
        """One for each output. Nobody reads those at padding, and rounding sways them most."""
        masks = [case.inputs[at] for at in self.traits.mask_inputs]
        kept = without_padding(expected, masks, case.inputs)
        if any(new is not old for new, old in zip(kept, expected, strict=True)):
            expected, actual = kept, without_padding(actual, masks, case.inputs)
            self.caveats = [_PADDING] if case.is_real else self.caveats
        if case.origin == "made up" and _token_counts(case):
            actual = list(map(_level_with, self.traits.names, actual, expected))
        return snr.ratios(self.traits.names, expected, actual, self.traits.ranked)

    def _level(self, case: Case, ratio: snr.Ratio, is_float: bool) -> Level:
        level = ratio.level(self.limits)
        if case.is_real or level == "none":
            return level
        if case.origin == "derived" and is_float:
            spare = limits.REPEATED_TEXT_DB if self._repeats_tokens(case) else 0
            if ratio.db < self.limits.error - spare:
                return "error"
        # The file was not calibrated for made-up values, so only a collapse counts there.
        usual = min(self._usual.get(ratio.name, 0), limits.ROUGHLY_EQUAL_DB)
        least = max(min(limits.COLLAPSED_DB, self.limits.error), usual - limits.COLLAPSE_BY_DB)
        return level if ratio.db < (least if is_float else limits.COLLAPSED_DB) else "none"


def _level_with(name: str, actual: Tensor, expected: Tensor) -> Tensor:
    """A shift of all the tokens' logits changes no answer, and may be most of their noise."""
    is_of_tokens = "logits" in name and actual.ndim == 3 and actual.is_floating_point()
    if not is_of_tokens or actual.shape != expected.shape or actual.shape[2] < 2:
        return actual
    return actual - (actual - expected).median(-1, keepdim=True).values.nan_to_num(0, 0, 0)


def _token_counts(case: Case) -> list[int]:
    ids = (each for each in case.inputs if tensors.is_integer(each) and each.element_size() > 2)
    return [each.shape[-1] for each in ids if each.ndim == 2]


def _in_words(ratio: snr.Ratio, allowed: snr.Limits, level: str) -> tuple[str, str]:
    if ratio.has_lost_channel and ratio.db >= allowed.error:
        return "loses a channel", (
            f"{ratio.name}{ratio.channel} is at {ratio.channel_db:.1f} dB, though all of the output"
            f" is at {ratio.db:.1f} dB"
        )
    if ratio.db == -math.inf:
        return "gives NaN or infinity", f"output {ratio.name} is not finite where it should be"
    if ratio.is_relabelled and ratio.db >= allowed.warning:
        return "gives other labels", f"most of output {ratio.name} differs"
    limit = allowed.error if level == "error" else allowed.warning
    return "is too noisy", (
        f"output {ratio.name} has a signal-to-noise ratio of {ratio.db:.1f} dB, under {limit:g}"
    )
