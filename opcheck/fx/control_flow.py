"""Plain Python meanings of the higher-order ops.

torch's own implementations trace their subgraphs, so the nodes inside would see fake tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(goes_on: Body, body: Body, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    while goes_on(*carried, *fixed):
        carried = body(*carried, *fixed)
    return tuple(carried)


def _scan(body: Body, carried: Sequence[Any], scanned: Sequence[Any], fixed: Sequence[Any]) -> Any:
    count = len(carried)
    rows = []
    for slices in zip(*scanned, strict=True):
        outputs = body(*carried, *slices, *fixed)
        carried = outputs[:count]
        rows.append(outputs[count:])
    return (*carried, *(torch.stack(column) for column in zip(*rows, strict=True)))


def _map(body: Body, mapped: Sequence[Any], fixed: Sequence[Any]) -> Any:
    return _scan(body, (), mapped, fixed)


def _invoke_subgraph(body: Body, identifier: str, *operands: Any) -> Any:
    return body(*operands)


IMPLEMENTATIONS: dict[str, Body] = {
    "higher_order.cond": _cond,
    "higher_order.while_loop": _while_loop,
    "higher_order.scan": _scan,
    "higher_order.map_impl": _map,
    "higher_order.invoke_subgraph": _invoke_subgraph,
}
