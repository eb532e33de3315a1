"""Calls of translated ops that PyTorch's database has no samples for."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
Make = Callable[..., torch.Tensor]
"""Takes a shape, and gives random values in the dtype of the sweep."""


def _recurrent(gates: int, make: Make) -> list[torch.Tensor]:
    return [make(*shape) / 2 for shape in [(4 * gates, 3), (4 * gates, 4), *[(4 * gates,)] * 2]]


def _bags(make: Make) -> tuple[Any, ...]:
    return make(6, 3), torch.tensor([0, 2, 5, 1]), torch.tensor([0, 3])


_ONE_LAYER = (True, 1, 0.0, False, False, False)

EXTRA_ARGUMENTS: dict[str, Callable[[Make], tuple[Any, ...]]] = {
    "aten.lstm.input": lambda make: (
        make(5, 2, 3),
        [make(1, 2, 4), make(1, 2, 4)],
        _recurrent(4, make),
        *_ONE_LAYER,
    ),
    "aten.gru.input": lambda make: (make(5, 2, 3), make(1, 2, 4), _recurrent(3, make), *_ONE_LAYER),
    "aten.col2im.default": lambda make: (make(1, 8, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
    "aten.upsample_bicubic2d.default": lambda make: (make(1, 2, 4, 4), [7, 6], False),
    "aten.upsample_bilinear2d.default": lambda make: (make(1, 2, 4, 4), [7, 6], True),
    "aten._upsample_bicubic2d_aa.default": lambda make: (make(1, 2, 8, 8), [3, 4], False),
    "aten.embedding_bag.default": _bags,
    "aten._embedding_bag.default": _bags,
    "aten.fake_quantize_per_tensor_affine.default": lambda make: (make(9), 0.1, 0, -128, 127),
    "aten.fake_quantize_per_channel_affine.default": lambda make: (
        make(2, 5),
        torch.tensor([0.1, 0.2]),
        torch.tensor([0, 3], dtype=torch.int32),
        *(0, -128, 127),
    ),
    "aten.hardtanh_backward.default": lambda make: (make(9), make(9), -0.5, 0.5),
    "aten.fill.Tensor": lambda make: (make(2, 3), make()),
    "aten.where.Scalar": lambda make: (make(9) > 0, 1.5, -2.0),
    "aten._unique.default": lambda make: (make(9).round(),),
    "aten.bincount.default": lambda make: (torch.tensor([0, 2, 2, 5]), make(4)),
    "aten.view_as_real.default": lambda make: (torch.complex(make(3), make(3)),),
    **{
        f"aten.{window}_window.default": lambda make: (9,)
        for window in ("hann", "hamming", "blackman")
    },
}
