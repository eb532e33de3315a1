"""The CTC loss, by the forward algorithm."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import Size, cast, flat, indices, padded, select, take, total
from opcheck.mend.formulations.reductions import logsumexp
from opcheck.mend.formulations.registry import formulates

_NONE, _MEAN = 0, 1

Lengths = Tensor | Sequence[Size]


@formulates("the forward algorithm", "ctc_loss.Tensor", "ctc_loss.IntList")
def ctc_loss(
    source: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int,
    reduction: int,
    zeroes_infinity: bool,
) -> Tensor:
    scores = cast(source if source.dim() == 3 else source.unsqueeze(1), torch.float64)
    frames, counts = (
        flat(torch.as_tensor(each)).long() for each in (input_lengths, target_lengths)
    )
    labels = _with_blanks(cast(targets, torch.int64), counts, blank, scores.shape[0])
    place = indices(labels.shape[1], labels)
    # A path stays, moves on by one, or jumps the blank between two labels that differ.
    back = place.unsqueeze(1) - indices(3, place)
    sources = back.clamp(min=0)
    is_same = take(labels, 1, sources) == labels.unsqueeze(2)
    is_barred = (back < 0) | (is_same & (indices(3, place) == 2))
    costs = select(is_barred, -math.inf, torch.zeros_like(is_barred, dtype=scores.dtype))
    emitted = scores.gather(2, labels.expand(scores.shape[0], *labels.shape))
    is_inside = (indices(scores.shape[0], frames).unsqueeze(1) < frames).unsqueeze(2)
    start = select(place > 0, -math.inf, torch.zeros_like(labels, dtype=scores.dtype))
    paths, _ = torch.ops.higher_order.scan(_step, [start], [emitted, is_inside], (sources, costs))
    behind = 2 * counts.unsqueeze(1) - place
    losses = -logsumexp(select((behind != 0) & (behind != 1), -math.inf, paths), 1, False)
    losses = select(losses == math.inf, 0, losses) if zeroes_infinity else losses
    if reduction == _NONE:
        return cast(losses if source.dim() == 3 else losses[0], source.dtype)
    is_mean = reduction == _MEAN
    return cast((losses / counts.clamp(min=1)).mean() if is_mean else total(losses), source.dtype)


def _with_blanks(targets: Tensor, counts: Tensor, blank: int, frames: Size) -> Tensor:
    """For each sequence: its labels with a blank before, between and after them."""
    if targets.dim() == 2:
        most, starts = targets.shape[1], indices(targets.shape[0], counts) * targets.shape[1]
    else:  # One after the other. No path reaches more labels than there are frames.
        most, starts = torch.sym_min(targets.shape[0], frames), counts.cumsum(0) - counts
    place, every = indices(2 * most + 1, counts), flat(targets)
    is_blank = (place % 2 == 0) | (place // 2 >= counts.unsqueeze(1))
    wanted = select(is_blank, every.shape[0], starts.unsqueeze(1) + place // 2)
    return take(padded(every, 0, after=1, value=blank), 0, wanted)


def _step(
    paths: Tensor, emitted: Tensor, inside: Tensor, sources: Tensor, costs: Tensor
) -> list[Tensor]:
    later = logsumexp(take(paths, 1, sources) + costs, 2, False) + emitted
    return [torch.where(inside, later, paths), total(emitted)]
