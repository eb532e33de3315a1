"""The calls on which each formulation is held against its op."""

import math

import torch

from tests.mend.formulations.drawing import T, cases, double, finite, index, ints, mask

LIMITS = [-(2**63), 2**63 - 1, -1, 123456789012345678, -(2**53) - 1]
MILD = [math.nan, 0.0, 1.0, -1.0, 1e-20, -1e-6, 20.0, -20.5]


def first(result):
    return result[0]


def dividend():
    return ints("e", special=LIMITS[1:])


def divisor():
    return ints("e", special=LIMITS, then=lambda x: x + (x == 0))


DIVISION = [
    *cases("floor_divide remainder.Tensor div.Tensor", T("m", "e"), T("e")),
    *cases("floor_divide remainder.Tensor fmod.Tensor", dividend(), divisor()),
    *cases("floor_divide.Scalar remainder.Scalar", double("e"), 0.1),
    *cases("gcd", dividend(), dividend()),
    *cases("gcd lcm", ints("e", dtype=torch.int8), ints("m", "e", dtype=torch.int8)),
    *cases("remainder.Scalar_Tensor", 7, T("e")),
    *cases("divide.Tensor", T("e"), ints("e")),
    *cases("div.Scalar", T("e", dtype=torch.float16), 100000.0),
    *cases("div.Tensor_mode", dividend(), divisor(), rounding_mode="trunc"),
    *cases("div.Tensor_mode", T("e"), T("e"), rounding_mode="trunc"),
    *cases("div.Scalar_mode", ints("e", dtype=torch.int8), -3, rounding_mode="floor"),
]

ELEMENTARY = [
    *cases("log1p expm1 log_sigmoid sigmoid silu tanh sinh cosh asinh acosh", T("e")),
    *cases("atanh tan asin acos sign isinf isfinite", T("e")),
    *cases("log1p expm1 tanh sinh asinh asin", double("e", special=MILD)),
    *cases("frexp.Tensor", T("e")),
    *cases("frexp.Tensor", double("e", special=[5e-324, 1.7e308, -0.5, 2 - 2**-52, 2.0**70])),
    *cases("signbit", T("e", special=[-0.0, 0.0, -math.inf, math.inf])),
    *cases("softplus", T("e"), 2.0, 5.0),
    *cases("atan2 hypot logaddexp", T("m", "e"), T("e")),
    *cases("atan2", double("e", special=[0.0, -0.0, math.inf]), finite("e")),
    *cases("fmax fmin maximum minimum", T("m", "e"), T("e")),
    *cases("maximum", mask("e"), mask("e")),
    *cases("ldexp.Tensor", T("e"), finite("e")),
    # Older releases of torch make the power of two first, whatever its dtype.
    *cases(
        "ldexp.Tensor" * (torch.__version__ >= "2.13"),
        T("e"),
        ints("e", low=-140, high=140, special=LIMITS),
    ),
    *cases("atan log2 log10", double("e", special=MILD)),
    *cases("clamp", T("e"), -1, 2.5),
    *cases("clamp.Tensor", T("e"), T("e"), T("e")),
    *cases("eq.Tensor ge.Tensor", T("e", dtype=torch.float16), T(then=lambda x: x * 0 + 0.1)),
    *cases("floor", ints("e")),
    *cases("rsub.Scalar", ints("e"), 1.0),
]

SPECIAL = [
    *cases("lgamma digamma erf erfc special_erfcx", T("e")),
    *cases("lgamma digamma erf erfc special_i0e special_i1e", double("e", special=MILD)),
    *cases("i0 special_i1 gelu", T("e", special=MILD)),
    *cases("gelu", finite("e"), approximate="tanh"),
    *cases("erfinv", T("e", then=torch.tanh)),
    *cases("erfinv special_ndtri", double("e", then=lambda x: x / 4)),
    *cases("polygamma", 1, T("e", special=MILD, then=torch.abs)),
    *cases("polygamma", 2, double("e", special=[0.5, 30.0], then=lambda x: x + 0.25)),
]

REDUCTIONS = [
    *cases("amax amin", T("b", "n", "m"), [-1, 1]),
    *cases("amax", T(), [0]),
    *cases("max min amax", T("n", "m")),
    *cases("max.dim min.dim argmax argmin", T("n", "b"), 0, True),
    *cases("max.dim", ints("n", special=LIMITS), 0),
    *cases("argmax", T("n", "m"), None, True),
    *cases("any all", mask("b", "m")),
    *cases("any.dim all.dim", T("b", "m"), -2),
    *cases("all.dims", mask("b", "m"), []),
    *cases("sum prod", finite("b", "m")),
    *cases("sum.dim_IntList logsumexp", T("b", "m"), [-1], True),
    *cases("sum", ints("e", special=LIMITS)),
    *cases("prims::prod", finite("b", "m"), [0]),
]

SCANS = [
    *cases("cumprod cummax cummin logcumsumexp", T("e", "m"), 0),
    *cases("cumprod cummax cummin", ints("b", 20, low=-2, high=4), -1),
    *cases("cumprod cummax", T(), 0),
    *cases("cummax cummin logcumsumexp", T("b", "l", special=[-math.inf, 9.0]), 1),
    *cases("cummax cummin", ints(700, special=LIMITS), 0),
    *cases("cumprod", T("l", special=[-1.0], then=lambda x: 1 + x / 50), 0),
]

ORDERING = [
    *cases("sort.stable", T("e", "m"), stable=True, dim=0, descending=True),
    *cases("sort", T("b", "n"), compared=first),
    *cases("topk", T("b", "h"), 3, compared=first),
    *cases("topk", T("h", "b"), 4, 0, False, compared=first),
    *cases("topk", T(), 1),
    *cases("kthvalue", T("h", "b"), 3, 0, compared=first),
    *cases("median.dim", T("n", "b"), 0, True),
    *cases("nanmedian.dim", T("b", "m"), 1, compared=first),
    *cases("median nanmedian", T("b", "m")),
    *cases("mode", ints("b", "h", low=0, high=4)),
]

SEARCHING = [
    *cases("searchsorted.Tensor", T("e", then=lambda x: x.sort().values), T("b", "m")),
    *cases("searchsorted.Tensor", T("b", 7), T("b", "m"), side="right", out_int32=True),
    *cases("searchsorted.Scalar", ints(4), 2.5, sorter=ints(4, then=torch.argsort)),
    *cases("bucketize.Tensor", T("e"), T(3), right=True),
    *cases("isin.Tensor_Tensor", ints("b", "m"), ints("e")),
    *cases("isin.Tensor_Tensor", T("n"), T(3), invert=True),
    *cases("masked_select", T("b", "m"), mask("m")),
    *cases("nonzero", T()),
    *cases("nonzero_static", mask("m", "h"), size=9),
    *cases("unique_consecutive", ints("n", "m", low=0, high=2), True, True),
    *cases("unique_consecutive", ints("n", 2, low=0, high=2), True, True, 0),
    *cases("unique_dim", ints(2, "n", low=0, high=3), 1, True, True, True),
    *cases("unique_dim", ints("n", "m", low=0, high=2), 0, True, True, True),
    *cases("bincount", index("e", below=9), None, 3),
    *cases("bincount", index("n", below=9), finite("n")),
    *cases("histc", finite("n"), 5),
    *cases("histc", T("e"), 4, -2, 2),
    *cases("repeat_interleave.Tensor", index("n", below=3)),
    *cases("repeat_interleave.self_Tensor", T("b", "m"), index("m", below=3), 1),
]

SCATTERING = [
    *(
        case
        for how, own in (("mean", True), ("mean", False), ("amax", False), ("amin", True))
        for case in cases(
            "scatter_reduce.two",
            *(T("m", "h"), 0, index("e", 4, below="m"), T("e", "w", special=MILD), how),
            include_self=own,
        )
    ),
    *cases("index_reduce", ints(2, "m"), 1, index("e", below="m"), ints(2, "e"), "mean"),
    *cases("index_reduce", T(3), 0, index(5, below=3), finite(5), "prod", include_self=False),
    *cases("scatter.value_reduce", T("m"), 0, index("e", below="m"), 1.5, reduce="multiply"),
    *cases("scatter.src scatter_add", T(), 0, index(below=1), T()),
    *cases("scatter.src scatter_add", T("m", "h"), 1, index("m", 1, below="h"), T("m", "w")),
    *cases("put", T("m", "h"), ints("e", low=-5, high=5), finite("e"), True),
    *cases("index_put", T("b", "m", 2), [mask("b", "m")], T(2)),
    *cases(
        "index_put",
        T(3, "m"),
        [mask(3, then=lambda x: torch.arange(3) == x.sum() % 3), mask("m")],
        T(),
    ),
    *cases(
        "index_put", T("b", 4), [None, mask(4, then=lambda x: x.int().argsort() < 2)], T("b", 2)
    ),
    *cases(
        "index_put",
        *(
            T("h", 2, "w"),
            [ints("m", 1, low=-5, high=5), None, index("e", below="w")],
            finite(2),
            True,
        ),
    ),
]

POOLING = [
    *cases("adaptive_avg_pool1d adaptive_max_pool1d", T("m", 2, "n"), [4]),
    *cases("_adaptive_avg_pool2d adaptive_max_pool2d", T("b", 2, "h", "w", special=MILD), [3, 7]),
    *cases("adaptive_max_pool2d", T(1, "h", "w"), [2, 3]),
    *cases("_adaptive_avg_pool3d adaptive_max_pool3d", finite(2, 3, 4, "w"), [2, 3, 2]),
    *cases("avg_pool1d", T("m", "w", special=MILD), [3], [2], [1], True, True),
    *cases("avg_pool2d", finite("b", 2, "h", "w"), [2], [], [1], True, False),
    *cases("avg_pool2d", finite(2, "h", "w"), [3, 2], [2, 3], [1, 0], False, True, 5),
    *cases("avg_pool3d", finite(1, 4, 5, "w"), [2, 3, 2], [2], [1], True, True, -3),
    *cases("max_pool2d_with_indices", T("b", 2, "h", "w"), [3, 2], [2], [1], [2, 1], True),
    *cases(
        "fractional_max_pool2d",
        T("m", 2, "h", "w"),
        [2, 3],
        [3, 2],
        T("m", 2, 2, then=torch.rand_like),
    ),
    *cases(
        "fractional_max_pool3d",
        T(2, 5, 4, 7),
        [2, 1, 2],
        [3, 1, 4],
        T(1, 2, 3, then=torch.rand_like),
    ),
    *cases("max_pool1d", finite("b", 2, "w"), [3], [2], [1], [1], True),
    *cases("max_pool3d", T(1, 3, 4, "w"), [2]),
]

FAMILIES = {
    "division": DIVISION,
    "elementary": ELEMENTARY,
    "special": SPECIAL,
    "reductions": REDUCTIONS,
    "scans": SCANS,
    "ordering": ORDERING,
    "searching": SEARCHING,
    "scattering": SCATTERING,
    "pooling": POOLING,
}
