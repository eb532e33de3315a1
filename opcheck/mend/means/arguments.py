"""The same op with its arguments in a simpler form that means the same."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opcheck.exporter.private import schema_of
from opcheck.fx import tensors
from opcheck.mend.means.proposal import FailingCall, Proposal, by_name

Named = dict[str, Any]

_LEFT_OUT = object()
_HINTS = ("memory_format", "layout", "device", "pin_memory", "non_blocking", "sparse_grad")
_PER_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_padding")


def _explicit_dims(op: Any, named: Named) -> Named:
    takes_list = any(a.name == "dim" and "List" in str(a.type) for a in schema_of(op).arguments)
    source = next(iter(tensors.tensors_in(named)), None)
    if source is None or source.ndim == 0:
        return {}
    dim = named.get("dim")
    if takes_list and not dim:
        return {"dim": list(range(source.ndim))}
    if takes_list and min(dim) < 0:  # type: ignore[arg-type]
        return {"dim": sorted(each % source.ndim for each in dim)}  # type: ignore[union-attr]
    return {"dim": dim + source.ndim} if isinstance(dim, int) and dim < 0 else {}


def _one_number_for_each_axis(op: Any, named: Named) -> Named:
    changes = {}
    for argument in schema_of(op).arguments:
        weight = named.get("weight")
        count = weight.ndim - 2 if torch.is_tensor(weight) else argument.N
        given = named.get(argument.name)
        if argument.name in _PER_AXIS and isinstance(given, list | tuple) and count:
            numbers = given or named.get("kernel_size", ())
            full = list(numbers) * count if len(numbers) == 1 else list(numbers)
            changes.update({argument.name: full} if len(full) != len(given) else {})
    return changes


def _without_hints(op: Any, named: Named) -> Named:
    hints = (*_HINTS, "output_size") if "repeat_interleave" in op.name() else _HINTS
    optional = {a.name for a in schema_of(op).arguments if a.has_default_value()}
    return {name: _LEFT_OUT for name in hints if name in named and name in optional}


def _without_empty_operands(op: Any, named: Named) -> Named:
    operands = named.get("tensors", ())
    kept = [each for each in operands if not any(type(n) is int and n == 0 for n in each.shape)]
    return {"tensors": kept} if 0 < len(kept) < len(operands) else {}


def _broadcast(op: Any, named: Named) -> Named:
    operands = {name: value for name, value in named.items() if torch.is_tensor(value)}
    elementwise = torch.Tag.pointwise in op.tags or op.overloadpacket is torch.ops.aten.copy
    if not elementwise or len({str(value.shape) for value in operands.values()}) < 2:
        return {}
    return dict(zip(operands, torch.broadcast_tensors(*operands.values()), strict=True))


def _full_mask(op: Any, named: Named) -> Named:
    mask, query, key = (named.get(name) for name in ("attn_mask", "query", "key"))
    if mask is None or query is None or key is None:
        return {}
    return {"attn_mask": mask.expand(*query.shape[:-1], key.shape[-2])}


def _cast_beforehand(op: Any, named: Named) -> Named:
    source, dtype = named.get("self"), named.get("dtype")
    if dtype is None or not torch.is_tensor(source) or op.overloadpacket is torch.ops.aten._to_copy:
        return {}
    return {"self": source.to(dtype), "dtype": None}


_SIMPLIFIERS: dict[str, Callable[[Any, Named], Named]] = {
    "given its dimensions explicitly": _explicit_dims,
    "given one number for each axis": _one_number_for_each_axis,
    "called without its hints": _without_hints,
    "called without its empty operands": _without_empty_operands,
    "given operands of one shape": _broadcast,
    "given its mask in full": _full_mask,
    "given an input that already has its dtype": _cast_beforehand,
}


def propose(fault: FailingCall) -> Iterator[Proposal]:
    if not fault.is_op:
        return
    op = fault.call.target
    example = by_name(op, *fault.call.bind(fault.example))
    for done, simplify in _SIMPLIFIERS.items():
        if simplify(op, example):
            yield Proposal(done, _simplified(op, simplify))
    if torch.Tag.pointwise in op.tags and fault.gives_tensors:
        operands = list(example.values())[:2]
        if any(map(_is_number, operands)) and any(map(torch.is_tensor, operands)):
            yield Proposal("given its number as a tensor", _numbers_as_tensors(op))


def _simplified(op: Any, simplify: Callable[[Any, Named], Named]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        named = by_name(op, args, kwargs)
        named |= simplify(op, named)
        return op(**{name: value for name, value in named.items() if value is not _LEFT_OUT})

    return function


def _numbers_as_tensors(op: Any) -> Callable[..., Any]:
    def function(first: Any, second: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = torch.result_type(first, second)
        operands = (
            torch.tensor(each, dtype=dtype) if _is_number(each) else each.to(dtype)
            for each in (first, second)
        )
        return op.overloadpacket(*operands, *args, **kwargs)

    return function


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool)
