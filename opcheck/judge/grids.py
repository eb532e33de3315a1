"""The model of rounding, for numbers that lie on a grid: quantized integers and narrow floats."""

from typing import Any

import ml_dtypes
import numpy as np

from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.judge.rounding import Disturbance

Array = np.ndarray[Any, Any]


class Regridding(Disturbance):
    """Rounds by ``gain`` times as much as the grid does, since less than a step cannot be stored.

    What moves in the end is to be divided by the gain.
    """

    def __init__(self, number: int, before: "Regridding | None" = None) -> None:
        super().__init__(2 * number + 1)  # Its opposite would move an output just as far.
        self.gain: float = limits.GRID_GAINS[number % len(limits.GRID_GAINS)]
        if before and self.gain == max(limits.GRID_GAINS):
            # A scale that a mask has set rounds all other values to nothing.
            self.gain = max(self.gain, 1 / before._least_loss)
        self._least_loss: float = 1.0
        """In steps, what the coarsest grid typically took from its values."""

    def moved(self, stored: Array, lost: Array | None = None, levels: int = 0) -> Array:
        """``lost`` is what rounding took away, if that is known. A bit field has ``levels``."""
        values, is_float = stored.astype(np.float32), "float" in stored.dtype.name
        info: Any = ml_dtypes.finfo(stored.dtype) if is_float else ml_dtypes.iinfo(stored.dtype)
        low, high = (0, levels - 1) if levels else (float(info.min), float(info.max))
        step: Any = np.float32(1)
        if is_float:
            if lost is None and _are_counts(values, float(info.eps)):
                return stored
            eps = float(info.eps) * (limits.FREE_EPS if stored.itemsize > 2 else 1)
            step = np.maximum(eps * np.abs(values), float(info.smallest_subnormal))
        with np.errstate(all="ignore"):
            if lost is None:
                moved = self._within(values, self.gain * step / 2)
            else:
                # Errors that all go one way add up, so they keep their signs where they can.
                lost = np.nan_to_num(lost, posinf=0, neginf=0)
                sample = np.abs(lost.reshape(-1)[:: 1 + lost.size // limits.SAMPLE_SIZE])
                if not is_float and sample.any():
                    self._least_loss = min(self._least_loss, float(np.median(sample[sample > 0])))
                lost = np.clip(lost.astype(np.float64) * self.gain, low - high, high - low)
                lost = np.where((values + lost > high) | (values + lost < low), -lost, lost)
                moved = self._within(values + lost, (lost != 0) * step / 2)
            moved = np.clip(moved if is_float else np.rint(moved), low, high)
            return np.asarray(np.where(np.isfinite(values), moved, values).astype(stored.dtype))

    def any_loss(self, integers: Array) -> Array:
        """What rounding may have taken from these."""
        return self._within(np.zeros(integers.shape, np.float32), 0.5)

    def roughened(self, value: Array, steps: int) -> Array:
        """A float input of a kernel that quantizes it by itself, to so many steps of its range."""
        values = value.astype(np.float32)
        step = (values.max(initial=0) - values.min(initial=0)) / steps
        return self._within(values, (values != 0) * self.gain * step / 2).astype(value.dtype)

    def _within(self, values: Array, reach: Any) -> Array:
        value, most = (tensors.from_array(np.asarray(x, np.float32)) for x in (values, reach))
        return tensors.to_array(self._pushed(value, most)).reshape(values.shape)


def _are_counts(values: Array, eps: float) -> bool:
    """Whole numbers that the type holds exactly: a mask, an exponent, a size."""
    return bool(((values == np.rint(values)) & (np.abs(values) <= 2 / eps)).all())
