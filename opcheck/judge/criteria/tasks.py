"""Telling from a model's outputs what it is for, and so how to measure its answers."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opcheck.judge import limits
from opcheck.judge.criteria.criterion import Traits
from opcheck.judge.measures import Boxes, Cosine, Detections, Explained, Label, Measure, TopToken

TOP_TOKEN = "KL and top token"
_CLASSES = re.compile(r"logit|prob|class|label|softmax|seg|mask|\btag|\bcls")
_FEATURES = re.compile(r"emb|hidden|feat|pool|vector|latent|present|past|state|normaliz")
_NUMBERS = re.compile(
    r"regress|depth|box|value|coord|keypoint|image|audio|wave|flow|recon|forecast"
)
_KINDS = {"label": _CLASSES, "cosine": _FEATURES, "variance": _NUMBERS}
_CACHES = re.compile(r"present|past|cache")
_BOXES = re.compile(r"box|detect|\bdets?\b")


class Row(NamedTuple):
    """One input and the reference's outputs for it, with no batch axis."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    label: Tensor | None = None
    """What came with the input, and was not for the model."""


def measures_for(
    rows: Sequence[Row], chosen: Collection[int], traits: Traits, asked: str | None = None
) -> list[Measure]:
    """One for each of the chosen outputs, or for several together. The task's own comes first."""
    boxes = None if asked else _boxes(rows, chosen, traits)
    others = (at for at in chosen if not boxes or at not in boxes.outputs)
    found = [_measure(rows, at, traits, asked) for at in others]
    if any(isinstance(each, TopToken) for each in found):  # Its cache is nobody's answer.
        found = [each for each in found if not _CACHES.search(traits.names[each.outputs[0]])]
    kinds = TopToken, Label, Cosine, Explained
    return [*filter(None, [boxes]), *sorted(found, key=lambda each: kinds.index(type(each)))]


def runs_over_tokens(output: Tensor, mask: Tensor, name: str) -> bool:
    """Whether one input's output has a place for each token that the mask is for."""
    if output.ndim == 1 and output.is_floating_point():  # Or else it is one vector, by chance.
        return len(output) == len(mask) and any(word in name for word in ("start", "end"))
    return output.ndim > 0 and len(output) == len(mask)


def _measure(rows: Sequence[Row], at: int, traits: Traits, asked: str | None) -> Measure:
    first, own = rows[0].outputs[at], [at]
    hints = [hint.lower() for hint in (traits.names[at], *traits.hints.get(at, ()))]
    found = (each for hint in hints for each in _KINDS.values() if each.search(hint))
    told = _KINDS[asked] if asked else next(found, None)
    if not told and (label := rows[0].label) is not None:
        is_target = label.is_floating_point() and label.shape[1:].numel() == first.numel()
        told = _NUMBERS if is_target and first.numel() < limits.EMBEDDING_STEP else None
    is_map = first.ndim > 2 or (first.ndim == 2 and "conv" in hints)
    axis = 0 if is_map and ("conv" in hints or len(first) <= first.shape[-1]) else -1
    width = first.shape[axis] if first.ndim else 1
    each = " per pixel" if is_map else " per token" if first.numel() > width else ""
    if not first.is_floating_point():
        each = "" if first.numel() == 1 else " per pixel" if first.ndim > 1 else " per token"
        is_ranked = at in traits.ranked
        return Label("top label" + ("s" if is_ranked else each), own, None, None, is_ranked)
    is_scores = told is _CLASSES or (not told and each)
    if width == traits.vocabulary and is_scores and not (is_map or asked):
        return TopToken(TOP_TOKEN, own)
    is_spatial = is_map and width in (3, *(len(x) for x in rows[0].inputs if x.ndim == first.ndim))
    is_alike = is_spatial and any(_follows(first, given) for given in rows[0].inputs)
    is_binary = told is _CLASSES or (not told and width == 1 and not is_alike)
    if "sigmoid" in hints and is_binary:
        return Label(f"top label{each}", own, None, 0.5)
    if width == 1 and told is _CLASSES and (is_map or asked):
        return Label(f"top label{each}", own, None, 0.0)
    if width > 1 and (told is _CLASSES or (not asked and _is_distribution(first, axis))):
        names = traits.labels if len(traits.labels) == width else {}
        return Label(f"top label{each}", own, axis, names=names)
    is_wide = width >= limits.EMBEDDING_STEP and not width % limits.EMBEDDING_STEP
    is_unit = width > 2 and bool(
        ((first.float().norm(dim=axis) - 1).abs() < limits.UNIT_NORM_SLACK).all()
    )
    if width > 1 and (told is _FEATURES or ((is_unit or is_wide) and not told)):
        return Cosine("cosine similarity", own, axis)
    alike = [row.outputs[at].double() for row in rows if row.outputs[at].shape == first.shape]
    columns = torch.stack(alike) if first.ndim < 2 and len(alike) > 2 else None
    # Numbers in ranges of their own have no top label, or always the same.
    is_constant = columns is not None and width > 1 and len(columns.argmax(-1).unique()) == 1
    is_squashed = "sigmoid" in hints or "tanh" in hints
    if told or width == 1 or is_alike or is_squashed or (is_constant and width <= 8):
        variance = None if columns is None else columns.nan_to_num().var(0, correction=0)
        return Explained("explained variance", own, variance)
    return Label(f"top label{each}", own, axis)


def _is_distribution(output: Tensor, axis: int) -> bool:
    sums = (each.sum(axis) for each in (output.float().abs(), output.float().exp()))
    return any(bool(((each - 1).abs() < limits.UNIT_SUM_SLACK).all()) for each in sums)


def _follows(output: Tensor, given: Tensor) -> bool:
    """Whether it is the input again, cleaner or larger."""
    if output.ndim != given.ndim or len(output) != len(given) or output.ndim > 4:
        return False
    resized = torch.nn.functional.interpolate(output[None].float(), given.shape[1:])
    both = torch.stack([resized.flatten(), given.flatten().float()])
    return bool(both.corrcoef()[0, 1] > limits.IMAGE_CORRELATION)


def _boxes(rows: Sequence[Row], chosen: Collection[int], traits: Traits) -> Boxes | None:
    outputs = max(rows, key=lambda row: sum(each.numel() for each in row.outputs)).outputs
    for at in chosen:
        held, hints = outputs[at], " ".join([traits.names[at], *traits.hints.get(at, ())]).lower()
        if held.ndim != 2 or not held.is_floating_point() or not held.numel():
            continue
        beside = [o for o in chosen if o != at and outputs[o].shape[:1] == held.shape[:1]]
        beside = [o for o in beside if outputs[o].ndim <= 2]
        is_named = bool(_BOXES.search(hints))
        if held.shape[1] == 4 and (is_named or (beside and bool((held[:, 2:] >= 0).all()))):
            scores = [outputs[o] for o in beside if outputs[o].is_floating_point()]
            are_logits = any(each.min() < 0 or each.max() > 1 for each in scores[:1])
            read, own = functools.partial(_apart, are_logits=are_logits), [at, *beside]
        elif layouts := [flip for flip in (False, True) if _is_packed(held, flip, is_named)]:
            table = held.T if layouts[0] else held
            has_ids = table.shape[1] == 6 and bool((table[:, 5] == table[:, 5].round()).all())
            read, own = functools.partial(_packed, flip=layouts[0], has_ids=has_ids), [at]
        else:
            continue
        boxes = torch.cat([read([row.outputs[o] for o in own])[0] for row in rows])
        if is_named or bool((boxes[:, 2:] >= 0).all()):
            are_corners = bool((boxes[:, 2:] >= boxes[:, :2]).all())
            return Boxes("matched boxes (IoU and class)", own, read, are_corners)
    return None


def _is_packed(held: Tensor, flip: bool, is_named: bool) -> bool:
    """Four columns of pixels, and then scores, or a score and a class."""
    table = held.T if flip else held
    if table.shape[1] < 5:
        return False
    scores = table[:, 4:5] if table.shape[1] == 6 else table[:, 4:]
    return bool(scores.min() >= 0 and scores.max() <= 1 and (is_named or table[:, :4].mean() > 2))


def _packed(outputs: Sequence[Tensor], flip: bool, has_ids: bool) -> Detections:
    table = outputs[0].T if flip else outputs[0]
    if has_ids:
        return table[:, :4], table[:, 4], table[:, 5].round()
    if flip or table.shape[1] == 5:
        return table[:, :4], table[:, 4:].amax(1), table[:, 4:].argmax(1)
    return table[:, :4], table[:, 4] * table[:, 5:].amax(1), table[:, 5:].argmax(1)


def _apart(outputs: Sequence[Tensor], are_logits: bool) -> Detections:
    boxes, *rest = outputs
    scores = next((each for each in rest if each.is_floating_point()), torch.ones(len(boxes)))
    classes = next((each for each in rest if not each.is_floating_point()), None)
    scores = scores.float() if scores.ndim == 2 else scores.float()[:, None]
    if are_logits:
        # A detector whose scores are a softmax has a last class for "nothing here".
        positive = float((scores.amax(1) > 0).float().mean())
        is_softmax = scores.shape[1] > 1 and positive > limits.SOFTMAX_BOXES
        scores = scores.softmax(1)[:, :-1] if is_softmax else scores.sigmoid()
    return boxes, scores.amax(1), scores.argmax(1) if classes is None else classes.flatten()
