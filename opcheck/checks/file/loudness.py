"""Signal-to-noise ratios of the outputs of a file that is meant to differ."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.models.trace import Entry
from opcheck.onnx_graph import narrow
from opcheck.results.base import number
from opcheck.results.precision import OutputNoise

_LOST_DB, _NEARLY_LOST_DB = 6.0, 10.0
_LEAST_GAP_DB = 20
"""A channel is lost, not merely weak, if it is this much noisier than its output."""
_LEAST_CHANNEL_ELEMENTS = 16
_LEAST_CHANNEL_PEAK = 0.05
_LEAST_LABELS = 16


@dataclass(frozen=True)
class Limits:
    """The ratios under which an output is an error, and a warning."""

    error: float
    warning: float

    @classmethod
    def of(cls, kind: str, min_snr_db: float | None) -> "Limits":
        if min_snr_db is not None:
            return cls(min_snr_db, min_snr_db)
        return cls(20, 30) if kind in narrow.HALVES else cls(6, 20)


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
        return self.channel_db < min(_NEARLY_LOST_DB, self.db - _LEAST_GAP_DB)

    @property
    def grade(self) -> float:
        return self.channel_db if self.has_lost_channel else self.db

    def level(self, limits: Limits) -> str:
        if self.db < limits.error or (self.has_lost_channel and self.channel_db < _LOST_DB):
            return "error"
        is_poor = self.db < limits.warning or self.has_lost_channel or self.is_relabelled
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
            db = decibels(count / max(want.numel(), _LEAST_LABELS))
            found.append(Ratio(name, db, is_relabelled=2 * count > want.numel()))
        elif at in reordered:
            orders = ((want.sort(a).values, got.sort(a).values) for a in range(want.ndim))
            found.append(Ratio(name, max(_db(*pair) for pair in [(want, got), *orders])))
        else:
            found.append(Ratio(name, _db(want, got), *_worst_channel(want.double(), got.double())))
    return found


def _db(expected: Tensor, actual: Tensor) -> float:
    return decibels(Entry(tensors.to_array(expected)).error_of(tensors.to_array(actual)))


def without_padding(output: Tensor, mask: object) -> Tensor:
    """Zeros where a token's mask is 0. Nobody reads those outputs, and rounding sways them most."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or output.shape[:2] != mask.shape:
        return output
    # A boolean mask may as well mark the padding itself.
    if mask.dtype == torch.bool or mask.all() or not ((mask == 0) | (mask == 1)).all():
        return output
    if not mask.any(1).all() or (mask.diff() != 0).sum(1).max() > 1:
        return output
    return output.masked_fill((mask.cpu() == 0).reshape(*mask.shape, *[1] * (output.ndim - 2)), 0)


def decibels(relative_error: float) -> float:
    return 0.0 - 20 * math.log10(relative_error) if relative_error else math.inf


def _worst_channel(expected: Tensor, actual: Tensor) -> tuple[str, float, float]:
    worst, of_second_axis = ("", math.inf), math.inf
    usable = expected.isfinite() & (expected.abs() < 1e30)
    expected, noise = expected.where(usable, 0), (actual - expected).where(usable, 0)
    for axis in range(1, expected.ndim):
        count = expected.shape[axis]
        if count < 2 or expected.numel() < _LEAST_CHANNEL_ELEMENTS * count:
            continue
        signals, noises = (each.movedim(axis, 0).flatten(1) for each in (expected, noise))
        dbs = 20 * (signals.norm(dim=1) / noises.norm(dim=1).nan_to_num(math.inf)).log10()
        peaks = signals.abs().amax(1)
        if axis == 1:
            of_second_axis = float(dbs.where(peaks > 0, torch.inf).min())
        # Nobody misses the probability of a class that never occurs.
        dbs[peaks <= _LEAST_CHANNEL_PEAK * min(1, float(peaks.max()))] = torch.inf
        if (lowest := float(dbs.min())) < worst[1]:
            worst = f"[{':, ' * axis}{int(dbs.argmin())}]", lowest
    return *worst, of_second_axis
