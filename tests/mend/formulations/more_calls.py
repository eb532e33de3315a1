"""The calls for the formulations of layers, of linear algebra and of complex numbers."""

import math

import torch

from tests.mend.formulations.calls import first
from tests.mend.formulations.drawing import T, cases, double, finite, index, ints, mask


def small(*shape, **more):
    return finite(*shape, then=lambda x: x / 8, **more)


def precise(*shape, **more):
    return double(*shape, special=[0.0, 1.0], **more)


IMAGE = precise("m", 2, "h", "w")
RESIZING = [
    *cases("upsample_nearest1d.vec _upsample_nearest_exact1d.vec", T("b", 2, "w"), None, [1.7]),
    *cases("upsample_nearest2d _upsample_nearest_exact2d", T("b", 1, "h", "w"), [7, 20]),
    *cases("upsample_linear1d", precise(1, 2, "w"), [7], True),
    *cases("upsample_bilinear2d.vec upsample_bicubic2d.vec", IMAGE, None, False, [0.75, 1.3]),
    *cases("upsample_bicubic2d _upsample_bicubic2d_aa", IMAGE, [4, 15], True),
    *cases("upsample_trilinear3d", small(1, 1, 3, 4, "w"), [5, 2, 8], False),
    *cases("_upsample_bilinear2d_aa _upsample_lanczos2d_aa", IMAGE, [3, 9], False),
    *cases("_upsample_bilinear2d_aa.vec", small(1, 1, "h", "w"), None, False, [0.4, 1.05]),
]

SAMPLING = [
    *cases("grid_sampler_3d", finite("b", 2, 3, "m", "w"), small("b", 2, "h", 1, 3), 0, 0, False),
    *cases("grid_sampler_3d", precise(2, 2, 3, "m", 4), precise(2, 2, 3, 2, 3), 0, 2, True),
    *cases("grid_sampler_3d", T(2, 2, 3, "m", 4), small(2, 2, 3, 2, 3), 1, 1, False),
    *cases("grid_sampler", precise(2, 2, "h", "w"), precise(2, "m", 3, 2), 0, 2, False),
]

DISTANCES = [
    *cases("cdist", finite("b", "m", 3), finite("h", 3)),
    *cases("_cdist_forward", finite(4, "e"), finite(3, "e"), 1.5, None),
    *cases("_cdist_forward", finite("m", 3), finite("h", 3), math.inf, None),
    *cases("_euclidean_dist", precise("m", 3), precise("h", 3, then=lambda x: x + 0.5)),
    *cases("_pdist_forward", finite("m", "h"), 0),
    *cases("pdist", finite("m", "h")),
]

QUERY, KEY = small("b", 4, "m", 3), small("b", 2, "h", 3)
HIDING = T("m", "h", special=[-math.inf], then=lambda x: x.masked_fill(x[:, :1] < 0, -math.inf))
ATTENTION = [
    *cases("scaled_dot_product_attention", QUERY, KEY, KEY, mask("m", "h"), enable_gqa=True),
    *cases("scaled_dot_product_attention", small("m", 3), small("h", 3), small("h", 2), HIDING),
    *cases(
        "_scaled_dot_product_flash_attention_for_cpu",
        *(small(2, 4, "m", 3), small(2, 2, "h", 3), small(2, 2, "h", 3), 0.0, True),
        scale=0.7,
    ),
]


def layer(gates, inputs, state=3, biased=True):
    weights = [small(3 * gates, inputs), small(3 * gates, state)]
    return weights + [small(3 * gates)] * 2 * biased + [small(state, 3)] * (state != 3)


RECURRENT = [
    *cases(
        "lstm.input",
        *(small(2, "b", 4), [small(1, "b", 2), small(1, "b", 3)], layer(4, 4, state=2)),
        *(True, 1, 0.0, False, False, False),
    ),
    *cases(
        "gru.input",
        *(small("b", "m", 4), small(4, "b", 3), layer(3, 4) * 2 + layer(3, 6) * 2),
        *(True, 2, 0.0, False, True, True),
    ),
    *cases(
        "rnn_tanh.input rnn_relu.input",
        *(small(12, 2, 4), small(1, 2, 3), layer(1, 4, biased=False)),
        *(False, 1, 0.0, False, False, False),
    ),
]

CONVOLUTION = [
    *cases("conv2d", precise("b", 4, "h", "w"), precise(6, 2, 3, 2), precise(6), [2], [1], [1], 2),
    *cases("conv1d", ints(2, "w"), ints(3, 2, 2), None, [1], [0], [3]),
    *cases(
        "convolution",
        *(precise("b", 4, "m", "w"), precise(4, 3, 3, 2), precise(6)),
        *([2, 1], [1, 0], [2, 3], True, [1, 2], 2),
    ),
    *cases("conv_transpose3d.input", small(1, 2, 2, 3, "m"), small(2, 1, 2, 1, 3), None, [2]),
]

ENDS = index(3, below=3, then=lambda x: torch.cat([x.cumsum(0)[:2], torch.tensor([5])]).int())
PRODUCTS = [
    *cases("_grouped_mm", small(5, 8), small(3, 8, 4), ENDS),
]


def regular(*shape):
    """No ties between pivots, and far from singular."""
    return precise(*shape, then=lambda x: x + torch.rand_like(x))


SQUARE = regular("b", 3, 3)
POSITIVE = precise("b", 3, 3, then=lambda x: x @ x.mT + torch.eye(3))
LINEAR_ALGEBRA = [
    *cases("linalg_inv linalg_inv_ex linalg_det _linalg_det _linalg_slogdet logdet", SQUARE),
    *cases("_linalg_det", regular(1, 1)),
    *cases("linalg_lu_factor_ex linalg_lu linalg_qr", regular("b", 2, 3)),
    *cases("linalg_matrix_exp", precise("b", 3, 3)),
    *cases("linalg_qr", regular(3, 2), "complete"),
    *cases("linalg_solve", SQUARE, precise("b", 3, "m")),
    *cases("linalg_solve_ex", regular(2, 2), precise("b", "m", 2), left=False),
    *cases("_linalg_solve_ex", regular(2, 2), precise(2), compared=first),
    *cases(
        "linalg_lu_solve", regular(2, 2), ints(2, low=2, high=3, dtype=torch.int32), precise(2, 3)
    ),
    *cases("linalg_solve_triangular", POSITIVE, precise("m", 3), upper=True, left=False),
    *cases("linalg_cholesky_ex cholesky_inverse", POSITIVE),
    *cases("triangular_solve", precise("b", 3, 2), POSITIVE, False, True),
    *cases("lu_unpack", regular(3, 2), ints(2, low=2, high=4, dtype=torch.int32)),
    *cases("linalg_cholesky", POSITIVE, upper=True),
    *cases("cholesky_solve", precise("b", 3, 2), POSITIVE, True),
]


def complex_(scale=1.0):
    return finite("e", 2, then=lambda x: torch.view_as_complex(x * scale).clone())


NONZERO = finite("e", 2, then=lambda x: torch.view_as_complex(x + 0.25).clone())
COMPLEX_NUMBERS = [
    *cases("abs angle _conj_physical sgn exp expm1 log sqrt sin cos tan tanh isnan", complex_()),
    *cases("reciprocal rsqrt log1p log2 log10 sinh cosh sigmoid", NONZERO),
    *cases("abs", complex_(1e30)),
    *cases(
        "div.Tensor",
        complex_(1e20),
        finite("e", 2, then=lambda x: torch.view_as_complex((x + 0.25) * 1e20).clone()),
    ),
    *cases("mul.Tensor eq.Tensor ne.Tensor", complex_(), finite("e")),
    *cases("add.Tensor sub.Tensor", complex_(), complex_(), alpha=2j),
    *cases("pow.Tensor_Scalar", complex_(), 2),
    *cases("pow.Tensor_Tensor", NONZERO, complex_(0.25)),
    *cases("where.self", mask("e"), complex_(), finite("e")),
    *cases("constant_pad_nd", complex_(), [1, 2], 1 + 2j),
]

LAYOUT = [
    *cases("pad", T("b", 2, "h", "w"), [2, -1, -2, 1], "circular"),
    *cases("replication_pad2d reflection_pad2d", T("b", 2, "h", "w"), [3, -1, -2, 1]),
    *cases("squeeze.dim", T("h", 1), 0),
    *cases("squeeze.dims", T("h", 1, 2), [1, 2]),
    *cases("prims::view_of", T("e")),
    *cases("as_strided", T(3, 4, then=torch.t), [2, 2], [1, 2], 1),
    *cases("diagonal_scatter", T(3, "b", 4), T("b", 2), 2, 0, 2),
    *cases("native_dropout", T("n"), 0.5, False),
]

CREATION = [
    *cases("scalar_tensor", 1700000001.3, dtype=torch.float64),
    *cases("arange.start_step", 0.0, 2.1, 0.3),
    *cases("arange.start", 1.1, 4.1),
    *cases("arange", 3.5, dtype=torch.float64),
    *cases("linspace", 0.1, -7, 6, dtype=torch.float64),
]

STARTS = index(4, below=6, then=lambda x: (x - x.min()).sort().values)
EMBEDDING = [
    case
    for mode, weights in ((0, finite("h")), (1, None), (2, None))
    for case in cases(
        "embedding_bag.padding_idx",
        *(finite(5, 3), index("h", below=5), STARTS, False, mode, False, weights, False, -3),
        compared=first,
    )
]

BITS = [math.inf, -math.inf, -0.0, 1e-42, -3e38, 6e-8, 5e-324]
VIEWS = [
    *(
        case
        for dtype in (torch.int32, torch.uint8, torch.int64)
        for case in cases("view.dtype", T("b", 2, special=BITS), dtype)
    ),
    *cases("view.dtype", T("n", dtype=torch.float16, special=BITS), torch.int16),
    *cases("view.dtype", double("n", special=BITS), torch.int64),
    *cases("view.dtype", ints("n", low=-(2**31), high=2**31, dtype=torch.int32), torch.float32),
    *cases("view.dtype", ints("m", 4, low=0, high=256, dtype=torch.uint8), torch.float16),
]

SCORES = finite("h", "m", 4, then=lambda x: x.log_softmax(2))
FRAMES, LABELS = index("m", below="h"), ints("m", 3, low=1, high=4)
ALIGNMENT = [
    *cases("ctc_loss.Tensor", SCORES, LABELS, FRAMES, index("m", below=4), 0, 0),
    *cases("ctc_loss.Tensor", SCORES, LABELS, FRAMES, index("m", below=4), 0, 1, True),
    *cases("ctc_loss.IntList", finite("h", 2, 4), index(5, below=3), [5, 4], [3, 2], 3, 2),
]

FAMILIES = {
    "views": VIEWS,
    "alignment": ALIGNMENT,
    "embedding": EMBEDDING,
    "resizing": RESIZING,
    "sampling": SAMPLING,
    "distances": DISTANCES,
    "attention": ATTENTION,
    "recurrent": RECURRENT,
    "convolution": CONVOLUTION,
    "products": PRODUCTS,
    "linear_algebra": LINEAR_ALGEBRA,
    "complex_numbers": COMPLEX_NUMBERS,
    "layout": LAYOUT,
    "creation": CREATION,
}
