"""Recurrent layers, step by step: with projections, in any dtype, and on an empty batch."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import cast, require, widened
from opcheck.mend.formulations.registry import formulates

_Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]
"""From the input's share of the gates, the state's share and the state, to the next state."""

# A longer sequence, or one of dynamic length, becomes a loop.
_MOST_UNROLLED_STEPS = 8


def _lstm(given: Tensor, carried: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    enter, forget, new, out = (given + carried).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return [out.sigmoid() * cell.tanh(), cell]


def _gru(given: Tensor, carried: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (reset, update, new), (own_reset, own_update, own_new) = given.chunk(3, 1), carried.chunk(3, 1)
    candidate = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return [candidate + (update + own_update).sigmoid() * (state[0] - candidate)]


def _tanh(given: Tensor, carried: Tensor, _state: Sequence[Tensor]) -> list[Tensor]:
    return [(given + carried).tanh()]


def _relu(given: Tensor, carried: Tensor, _state: Sequence[Tensor]) -> list[Tensor]:
    return [(given + carried).relu()]


def _step(cell: _Cell, parts: int, *tensors: Tensor) -> list[Tensor]:
    """The next state and then the output, from the state, the input and the weights."""
    state, (given, weight, bias, *projection) = tensors[:parts], tensors[parts:]
    hidden, *rest = cell(given, state[0] @ weight + bias, state)
    hidden = hidden @ projection[0] if projection else hidden
    return [hidden, *rest, hidden.clone()]


def _run(
    cell: _Cell, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], biased: bool
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer."""
    given = x @ weights[0].t() + weights[2] if biased else x @ weights[0].t()
    bias = weights[3] if biased else weights[1].new_zeros(weights[1].shape[0])
    shared = (weights[1].t(), bias, *(each.t() for each in weights[4 if biased else 2 :]))
    step = functools.partial(_step, cell, len(state))
    if not isinstance(x.shape[0], int) or x.shape[0] > _MOST_UNROLLED_STEPS:
        *state, outputs = torch.ops.higher_order.scan(step, state, [given], shared)
        return outputs, state
    each_output = []
    for moment in range(x.shape[0]):
        *state, output = step(*state, given[moment], *shared)
        each_output.append(output)
    return torch.stack(each_output), state


@formulates("the LSTM step by step", "lstm.input", cell=_lstm)
@formulates("the GRU step by step", "gru.input", cell=_gru)
@formulates("the RNN step by step", "rnn_tanh.input", cell=_tanh)
@formulates("the RNN step by step", "rnn_relu.input", cell=_relu)
def recurrent(
    source: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    cell: _Cell,
) -> tuple[Tensor, ...]:
    require(not (training and dropout), "no dropout")
    x = widened(source.transpose(0, 1) if batch_first else source)
    starts = [widened(each) for each in ([initial] if isinstance(initial, Tensor) else initial)]
    directions = 1 + bidirectional
    share = len(parameters) // (layers * directions)
    ends: list[list[Tensor]] = []
    for _ in range(layers):
        outputs = []
        for backwards in range(directions):
            weights = [widened(each) for each in parameters[len(ends) * share :][:share]]
            start = [each[len(ends)].clone() for each in starts]
            output, end = _run(cell, x.flip(0) if backwards else x, start, weights, biased)
            outputs.append(output.flip(0) if backwards else output)
            ends.append(end)
        x = torch.cat(outputs, 2)
    results = (x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True)))
    return tuple(cast(each, source.dtype) for each in results)
