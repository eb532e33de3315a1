"""Signal-to-noise ratios of the outputs of a file that is meant to differ."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.judge.nearness import error_against, masked_in
from opcheck.results.base import number
from opcheck.results.precision import OutputNoise
from opcheck.results.records import Level


@dataclass(frozen=True)
class Limits:
    """The ratios under which an output is an error, and a warning."""

    error: float
    warning: float

    @classmethod
    def of(cls, kind: str, min_snr_db: float | None) -> "Limits":
        if min_snr_db is not None:
            return cls(min_snr_db, min_snr_db)
        return cls(*limits.HALF_DB if "16" in kind else limits.QUANTIZED_DB)


@dataclass(frozen=True)
class Ratio:
    """One output's signal-to-noise ratio in decibels, and that of its worst channel."""

    name: str
    db: float
    channel: str = ""
    channel_db: float = math.inf
    slice_db: float = math.inf
    """The worst along the axis after the batch, however weak its signal."""
    is_relabelled: bool = False
    """Whether most of its labels differ, be they ever so few."""

    @property
    def has_lost_channel(self) -> bool:
        return self.channel_db < min(limits.NEARLY_LOST_CHANNEL_DB, self.db - limits.CHANNEL_GAP_DB)

    @property
    def grade(self) -> float:
        return self.channel_db if self.has_lost_channel else self.db

    def level(self, allowed: Limits) -> Level:
        if self.db < allowed.error or (
            self.has_lost_channel and self.channel_db < limits.LOST_CHANNEL_DB
        ):
            return "error"
        is_poor = self.db < allowed.warning or self.has_lost_channel or self.is_relabelled
        return "warning" if is_poor else "none"

    def record(self) -> OutputNoise:
        return OutputNoise(
            name=self.name,
            snr_db=number(round(self.db, 1)),
            worst_channel=self.channel,
            worst_channel_snr_db=number(round(self.channel_db, 1)) if self.channel else None,
        )


def ratios(
    names: Sequence[str],
    expected: Sequence[Tensor],
    actual: Sequence[Tensor],
    reordered: Collection[int] = (),
) -> list[Ratio]:
    """Rounding shuffles the near ties of a ranking, so the ``reordered`` outputs count as sets."""
    found = []
    for at, (name, want, got) in enumerate(zip(names, expected, actual, strict=True)):
        want, got = tensors.as_real(want), tensors.as_real(got)
        if want.shape != got.shape:
            found.append(Ratio(name, -math.inf))
        elif not want.is_floating_point():
            differing = ~torch.isin(got.long(), want.long()) if at in reordered else got != want
            # One label in a handful may flip by the least rounding.
            count = int(differing.sum())
            db = decibels(count / max(want.numel(), limits.LEAST_LABELS))
            found.append(Ratio(name, db, is_relabelled=2 * count > want.numel()))
        elif at in reordered:
            found.append(Ratio(name, max(_db(*pair) for pair in _in_any_order(want, got))))
        else:
            found.append(Ratio(name, _db(want, got), *_worst_channel(want.double(), got.double())))
    return found


def _in_any_order(expected: Tensor, actual: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Whole rows change places. With each column sorted, any two outputs would look alike."""
    yield expected, actual
    if expected.ndim in (1, 2):
        yield expected.sort().values, actual.sort().values
    if expected.ndim == 2:
        expected, actual = expected[None], actual[None]
    for axis in {1, expected.ndim - 1} if expected.ndim > 2 and expected.numel() else ():
        want, got = (each.movedim(axis, 1).flatten(2).float() for each in (expected, actual))
        if want.shape[2] > 1 and want.shape[1] <= limits.MOST_RANKED_ROWS:
            nearest = torch.cdist(want.nan_to_num(0, 0, 0), got.nan_to_num(0, 0, 0)).argmin(2)
            yield want, got.take_along_dim(nearest[..., None], 1)


def _db(expected: Tensor, actual: Tensor) -> float:
    value = tensors.to_array(expected)
    return decibels(error_against(tensors.to_array(actual), value, masked_in(value)))


def decibels(relative_error: float) -> float:
    return 0.0 - 20 * math.log10(relative_error) if relative_error else math.inf


def _worst_channel(expected: Tensor, actual: Tensor) -> tuple[str, float, float]:
    worst, of_second_axis = ("", math.inf), math.inf
    usable = expected.isfinite() & (expected.abs() < 1e30)
    expected, noise = expected.where(usable, 0), (actual - expected).where(usable, 0)
    for axis in range(1, expected.ndim):
        count = expected.shape[axis]
        if count < 2 or expected.numel() < limits.CHANNEL_ELEMENTS * count:
            continue
        signals, noises = (each.movedim(axis, 0).flatten(1) for each in (expected, noise))
        dbs = 20 * (signals.norm(dim=1) / noises.norm(dim=1).nan_to_num(math.inf)).log10()
        peaks = signals.abs().amax(1)
        if axis == 1:
            of_second_axis = float(dbs.where(peaks > 0, torch.inf).min())
        # Nobody misses the probability of a class that never occurs.
        dbs[peaks <= limits.CHANNEL_PEAK * min(1, float(peaks.max()))] = torch.inf
        if (lowest := float(dbs.min())) < worst[1]:
            worst = f"[{':, ' * axis}{int(dbs.argmin())}]", lowest
    return *worst, of_second_axis
