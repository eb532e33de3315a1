"""Attention from its definition: any rank, any mask, and rows that see no key."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    cast,
    indices,
    like,
    require,
    select,
    total,
    widened,
)
from opcheck.mend.formulations.registry import formulates


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    heads = query.shape[-3]
    return x.index_select(-3, indices(heads, x) // (heads // x.shape[-3]))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and the logsumexp of each row of scores."""
    q, k, v = widened(query), widened(key), widened(value)
    if grouped:
        k, v = _for_each_head(k, q), _for_each_head(v, q)
    factor = like(q.shape[-1], q).sqrt().reciprocal() if scale is None else like(scale, q)
    scores = (q * factor) @ k.transpose(-1, -2)
    if causal:
        ahead = indices(k.shape[-2], k) > indices(q.shape[-2], q).unsqueeze(1)
        scores = select(ahead, -math.inf, scores)
    if mask is not None and mask.dtype == torch.bool:
        scores = select(~mask, -math.inf, scores)
    elif mask is not None:
        scores = scores + cast(mask, scores.dtype)
    last = scores.dim() - 1
    top = scores.amax(last, keepdim=True)
    blind = top == -math.inf
    result = select(blind, 0, scores.softmax(last)) @ v
    log_sums = select(blind, 0, total((scores - top).exp(), keepdim=True).log() + top)
    return cast(result, query.dtype), log_sums.squeeze(last)


@formulates("attention from its definition", "scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    require(dropout == 0, "no dropout")
    return _attend(query, key, value, mask, causal, scale, grouped)[0]


@formulates("attention from its definition", "_scaled_dot_product_flash_attention_for_cpu")
def attention_and_log_sums(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    require(dropout == 0, "no dropout")
    return _attend(query, key, value, mask, causal, scale, grouped=True)
