"""Packed sequences during an export: the padded batch and its lengths."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from . import calls, graph, subgraphs
from .sequences import as_size, as_tensor


@dataclass(frozen=True)
class Packed:
    padded: Tensor
    """Time first."""
    lengths: Tensor


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> Any:
    if not graph.tracer():
        return rnn.pack_padded_sequence(input, lengths, batch_first, enforce_sorted)
    padded = input.transpose(0, 1) if batch_first else input
    return Packed(padded, calls.tensor(lengths, torch.int64))


def pad_packed_sequence(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> Any:
    if not isinstance(sequence, Packed):
        return rnn.pad_packed_sequence(sequence, batch_first, padding_value, total_length)
    padded, lengths = sequence.padded, sequence.lengths
    steps = torch.arange(as_size(lengths.max()) if total_length is None else total_length)
    padded = padded[steps.minimum(as_tensor(padded.shape[0] - 1))]
    is_real = (steps[:, None] < lengths)[(..., *[None] * (padded.ndim - 2))]
    padded = torch.where(is_real, padded, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def recurrent(layer: Any, sequence: Any, hx: Any = None) -> Any:
    """``layer(sequence, hx)``, for an RNN, a GRU or an LSTM."""
    if not isinstance(sequence, Packed):
        return layer(sequence, hx)
    x, lengths, sides = sequence.padded, sequence.lengths, 1 + layer.bidirectional
    if hx is None:
        sizes = layer.proj_size or layer.hidden_size, layer.hidden_size
        hx = tuple(x.new_zeros(layer.num_layers * sides, x.shape[1], size) for size in sizes)
    hx = hx if isinstance(hx, tuple) else (hx, hx)
    ends = []
    for depth in range(layer.num_layers):
        outputs = []
        for side in range(sides):
            name = f"l{depth}{'_reverse' * side}"
            start = [each[depth * sides + side] for each in hx]
            output, *end = _one_direction(layer, name, x, lengths, start)
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, -1)
    hidden, cell = map(torch.stack, zip(*ends, strict=True))
    return Packed(x, lengths), (hidden, cell) if layer.mode == "LSTM" else hidden


def _one_direction(
    layer: Any, name: str, x: Tensor, lengths: Tensor, start: list[Tensor]
) -> list[Tensor]:
    """A sequence's state stands still in its padding."""

    def through(kind: str, value: Tensor) -> Tensor:
        bias = getattr(layer, f"bias_{kind}_{name}", None)
        return torch.nn.functional.linear(value, getattr(layer, f"weight_{kind}_{name}"), bias)

    def step(carried: list[Tensor]) -> list[Tensor]:
        _, count, outputs, hidden, cell = carried
        time = (longest - 1 - count if name.endswith("reverse") else count)[None]
        own, recalled, new_cell = inputs[time][0], through("hh", hidden), cell
        if layer.mode == "LSTM":
            enter, forget, content, show = (own + recalled).chunk(4, -1)
            new_cell = forget.sigmoid() * cell + enter.sigmoid() * content.tanh()
            new = show.sigmoid() * new_cell.tanh()
            new = through("hr", new) if layer.proj_size else new
        elif layer.mode == "GRU":
            reset, keep, _ = (own + recalled).sigmoid().chunk(3, -1)
            content = (own.chunk(3, -1)[2] + reset * recalled.chunk(3, -1)[2]).tanh()
            new = content + keep * (hidden - content)
        else:
            new = (own + recalled).tanh() if layer.mode == "RNN_TANH" else (own + recalled).relu()
        is_real = (time < lengths)[:, None]
        states = torch.where(is_real, new, hidden), torch.where(is_real, new_cell, cell)
        return [count + 1 < longest, count + 1, outputs.index_put((time,), new[None]), *states]

    inputs, longest = through("ih", x), lengths.max()
    outputs = x.new_zeros(*x.shape[:2], start[0].shape[-1])
    return subgraphs.repeat([longest > 0, as_tensor(0), outputs, *start], step)[2:]
