"""A run of a model in which nothing is rounded on the way from one op to the next."""

import contextlib
import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from opcheck.exporter.private import pytree
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.interception import plainly
from opcheck.judge import float64, op_traits


class Unrounded:
    """Keeps a float64 twin of each storage, and computes every op from the twins.

    The model sees only its own dtypes, so code that reads ``finfo`` stays the same function.
    A twin has its storage's layout, so views and in-place ops need no more care.
    """

    def __init__(self) -> None:
        self._twins: WeakKeyDictionary[Any, dict[torch.dtype, Tensor]] = WeakKeyDictionary()

    def __call__(self, call: Call) -> Any:
        exact, is_moved = None, False
        if _has_twin(call):
            # An op may lack a double kernel, and a sparse or nested tensor has no plain storage.
            with contextlib.suppress(Exception):
                wide = call.map_arguments(self._read)
                pairs = zip(tensors.tensors_in((wide.args, wide.kwargs)), call.inputs, strict=True)
                is_moved = any(bool((twin != own).any()) for twin, own in pairs)
                exact = float64.run_in_double(wide, [])
        output = plainly(call)
        # A choice on values that nothing has rounded has one right answer, as in `x == 0.1`.
        if exact is None or not (is_moved or any(map(tensors.is_inexact, tensors.leaves(output)))):
            return output
        return pytree.tree_map(self._written, output, exact)

    def _read(self, value: Any) -> Any:
        """Always a copy, since the op may write to it."""
        if not isinstance(value, Tensor):
            return value
        wide = value.to(float64.TO_DOUBLE.get(value.dtype, value.dtype), copy=True)
        twin = self._twins.get(value.untyped_storage(), {}).get(value.dtype)
        if twin is None or len(twin) != _capacity(value):
            return wide
        # Where something else wrote to the storage, the twin no longer rounds to it.
        twin = _laid_out(twin, value)
        return twin.where(twin.to(value.dtype) == value, wide)

    def _written(self, output: Any, exact: Any) -> Any:
        if not isinstance(output, Tensor) or not isinstance(exact, Tensor):
            return output
        if output.shape != exact.shape:
            output = exact.to(output, copy=True)
        with contextlib.suppress(RuntimeError):  # It is broadcast, or has no plain storage.
            if wide := float64.TO_DOUBLE.get(output.dtype):
                twins, size = (
                    self._twins.setdefault(output.untyped_storage(), {}),
                    _capacity(output),
                )
                if len(twins.get(output.dtype, ())) != size or not size:
                    twins[output.dtype] = output.new_full((size,), math.nan, dtype=wide)
                _laid_out(twins[output.dtype], output).copy_(exact)
            output.copy_(exact)
        return output


def _has_twin(call: Call) -> bool:
    if op_traits.is_random(call) or op_traits.is_uninitialised(call) or float64.reads_bits(call):
        return False
    dtypes = (getattr(each, "dtype", each) for each in tensors.leaves((call.args, call.kwargs)))
    return any(isinstance(each, torch.dtype) and each in float64.TO_DOUBLE for each in dtypes)


def _capacity(value: Tensor) -> int:
    return value.untyped_storage().nbytes() // value.element_size()


def _laid_out(twin: Tensor, like: Tensor) -> Tensor:
    return twin.as_strided(like.shape, like.stride(), like.storage_offset())
