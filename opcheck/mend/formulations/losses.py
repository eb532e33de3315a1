"""Cross entropy and negative log likelihood, with every option."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import Size, cast, flat, like, select, total, widened
from opcheck.mend.formulations.registry import formulates

_NONE, _MEAN = 0, 1


def _classes_last(x: Tensor) -> Tensor:
    return widened(x).movedim(1, -1) if x.dim() > 2 else widened(x)


def _picked(
    scores: Tensor, target: Tensor, weight: Tensor | None, ignored: Size
) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's loss and weight, and whether it is ignored."""
    labels = cast(target, torch.int64).reshape(scores.shape[:-1])
    skipped = labels == ignored
    labels = select(skipped, 0, labels)
    losses = -scores.gather(-1, labels.unsqueeze(-1)).squeeze(scores.dim() - 1)
    if weight is None:
        weights = torch.ones_like(losses)
    else:
        weights = widened(weight).index_select(0, flat(labels)).reshape(labels.shape)
    return select(skipped, 0, losses * weights), select(skipped, 0, weights), skipped


def _reduced(losses: Tensor, reduction: int, whole: Tensor) -> Tensor:
    if reduction == _NONE:
        return losses
    return total(flat(losses)) / whole if reduction == _MEAN else total(flat(losses))


@formulates("the loss from its definition", "nll_loss_forward", "nll_loss2d_forward")
def nll_loss_and_weight(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Size
) -> tuple[Tensor, Tensor]:
    losses, weights, _ = _picked(_classes_last(x), target, weight, ignored)
    whole = total(flat(weights))
    reported = torch.zeros_like(whole) if reduction == _NONE and x.dim() > 1 else whole
    return cast(_reduced(losses, reduction, whole), x.dtype), cast(reported, x.dtype)


@formulates("the loss from its definition", "nll_loss", "nll_loss_nd", "nll_loss2d")
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Size
) -> Tensor:
    return nll_loss_and_weight(x, target, weight, reduction, ignored)[0]


@formulates("cross entropy from its definition", "cross_entropy_loss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: Size,
    smoothing: float,
) -> Tensor:
    scores = _classes_last(x).log_softmax(x.dim() - 1)
    weighted = scores if weight is None else scores * widened(weight)
    kept, spread = like(1 - smoothing, scores), like(smoothing, scores) / scores.shape[-1]
    if target.is_floating_point():
        losses = -total(weighted * (_classes_last(target) * kept + spread))
        return cast(_reduced(losses, reduction, like(math.prod(losses.shape), losses)), x.dtype)
    losses, weights, skipped = _picked(scores, target, weight, ignored)
    if smoothing:
        losses = losses * kept - select(skipped, 0, total(weighted)) * spread
    return cast(_reduced(losses, reduction, total(flat(weights))), x.dtype)
