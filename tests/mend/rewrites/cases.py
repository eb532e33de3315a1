"""Models that run in PyTorch and that a plain export gets wrong, each with inputs for every way."""

import math
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

CASES = {}


@dataclass
class Case:
    model: nn.Module
    inputs: list
    """The first is the example."""
    settings: dict = field(default_factory=dict)


def case(inputs, *axes, **layers):
    """``inputs`` gives the input sets, and ``axes`` has the dynamic ones of each argument."""

    def register(forward):
        def build():
            torch.manual_seed(0)
            model = type(forward.__name__, (nn.Module,), {"forward": forward})()
            for name, make in layers.items():
                setattr(model, name, make())
            sets = [each if isinstance(each, tuple) else (each,) for each in inputs()]
            return Case(model.eval(), sets, {"dynamic_shapes": axes} if axes else {})

        CASES[forward.__name__] = build
        return forward

    return register


def scaled():
    return [torch.randn(3, 4) * scale + shift for scale in (1, 0.05, 9) for shift in (0, -2, 2)]


def lengths():
    return [torch.randn(2, length, 4) for length in (6, 1, 2, 3, 7, 13)]


def durations():
    counts = [2, 1, 3], [1, 0, 4, 2, 2], [0, 5], [90, 80]
    return [(torch.randn(len(each), 4), torch.tensor(each)) for each in counts]


def linear():
    return nn.Linear(4, 4)


def linears():
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(4))


TIME = {1: "time"}


# Branches on values


@case(scaled, a=linear, b=linear)
def if_elif_else(self, x):
    if x.mean() > 1:
        y = self.a(x)
    elif x.mean() < -1:
        y = self.b(x).relu()
    else:
        y = x
    return y + 1


def limited(x):
    peak = x.abs().max()
    if peak <= 1:
        return x
    x = x / peak
    return x.tanh()


@case(scaled, a=linear)
def early_return_in_a_helper(self, x):
    return self.a(limited(x)) + limited(x * 2)


@case(scaled)
def conditional_expression(self, x):
    gain = 2.0 if (x.sum() > 0 and not x.std() > 3) or x.min() < -9 else 0.5
    return x * gain


@case(scaled, a=linear)
def only_raises_or_warns(self, x):
    if torch.isnan(x).any():
        raise ValueError(f"NaN in {x.sum().item():.2f}")
    y = self.a(x)
    assert y.abs().max() < 1e6
    if y.max() > 1e5:
        warnings.warn("large", stacklevel=1)
    return y


@case(scaled)
def writes_in_place(self, x):
    y = x.clone()
    row = y[0]
    if x.mean() > 0:
        y[:, 1:] *= 2
        y += 1
    return y, row


@case(scaled, a=linear)
def none_on_one_side(self, x):
    mask = None
    if (x < 0).any():
        mask = x < 0
    y = self.a(x)
    return y if mask is None else y.masked_fill(mask, 0.0)


def is_quiet(x):
    return bool(x.abs().max() < 1)


@case(scaled, a=linear, b=linear)
def helper_gives_a_bool(self, x):
    layer = self.a if is_quiet(x) else self.b
    return layer(x)


@case(scaled, a=linear)
def no_detections(self, x):
    found = x[x[:, 0] > 1]
    if len(found) == 0:
        return x.new_zeros(0, 4), x.new_zeros(1)
    return self.a(found), found.amax(0)[:1]


@case(scaled, layers=linears)
def early_exit(self, x):
    for layer in self.layers:
        x = layer(x)
        if x.abs().max() < 1:
            break
    return x


@case(scaled, layers=linears)
def routed_by_index(self, x):
    return self.layers[int(x.sum(0).argmax())](x)


@case(scaled, layers=linears, gate=linear)
def experts(self, x):
    chosen = self.gate(x).argmax(-1)
    out = torch.zeros_like(x)
    for number, expert in enumerate(self.layers):
        mask = chosen == number
        if not mask.any():
            continue
        out[mask] += expert(x[mask])
    return out


@case(scaled, weights=lambda: nn.Parameter(torch.randn(4, 4, 4)), gate=linear)
def experts_that_were_hit(self, x):
    shares, chosen = self.gate(x).softmax(-1).topk(2)
    masks = F.one_hot(chosen, 4).permute(2, 1, 0)
    out = torch.zeros_like(x)
    for number in (masks.sum((1, 2)) > 0).nonzero():
        number = number[0]
        if number == 4:
            continue
        rank, token = torch.where(masks[number])
        out.index_add_(0, token, x[token] @ self.weights[number] * shares[token, rank, None])
    return out


@case(scaled)
def appends_on_one_side(self, x):
    kept = [x[0]]
    for row in x:
        if row.sum() > 0:
            kept.append(row * 2)
    return torch.stack(kept)


# Sizes


@case(lengths, TIME)
def pads_to_a_multiple(self, x):
    if x.shape[1] % 3 != 0:
        x = F.pad(x, (0, 0, 0, 3 - x.shape[1] % 3))
    return x.reshape(2, -1, 12).sum(-1)


@case(lengths, TIME, a=linear)
def crops_long_inputs(self, x):
    if x.size(1) > 8:
        x = x[:, -8:] * 2
    elif x.size(1) == 1:
        x = x.repeat(1, 2, 1)
    return self.a(x)


@case(lambda: [(torch.randn(2, 3), torch.randn(2, n)) for n in (2, 0, 1, 5)], None, TIME)
def empty_cache(self, x, cache):
    joined = F.pad(x, (2, 0)) if cache.shape[1] == 0 else torch.cat([cache, x], 1)
    return joined.cumsum(1)


@case(lengths, TIME)
def frozen_numbers(self, x):
    x = x.transpose(0, 1)
    half = int(len(x) / 2) + math.ceil(x.shape[0] / 4)
    return x[:half] / math.sqrt(len(x)) + float(x.shape[0])


@case(lengths, TIME, cell=lambda: nn.GRUCell(4, 5))
def steps_over_time(self, x):
    state, outputs = None, []
    for t in range(x.shape[1]):
        state = self.cell(x[:, t], state)
        outputs.append(state)
    return torch.stack(outputs, dim=1), state


@case(lengths, TIME)
def writes_each_step(self, x):
    out, level = torch.zeros_like(x), 0
    for t, frame in enumerate(x.unbind(1)):
        level = 0.9 * level + frame
        out[:, t] = level
    return out


@case(lengths, TIME, a=linear)
def splits_into_windows(self, x):
    return torch.cat([self.a(part).softmax(1) for part in x.split(4, dim=1)], dim=1)


@case(lengths, TIME)
def slices_into_windows(self, x):
    means = []
    for start in range(0, x.shape[1], 4):
        means.append(x[:, start : start + 4].mean(1))
    return torch.stack(means, 1)


@case(lambda: lengths()[:1] + lengths()[2:], TIME)
def halves(self, x):
    first, second = x.chunk(2, dim=1)
    return first.sum(1) - second.sum(1)


class Grid(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = torch.arange(6.0)[None, :, None]

    def forward(self, x):
        if self.grid.shape[1:2] != x.shape[1:2]:
            self.grid = torch.arange(x.shape[1], dtype=x.dtype)[None, :, None]
        return x + self.grid


@case(lengths, TIME, grid=Grid)
def cached_grid(self, x):
    return self.grid(x)


# Loops


@case(scaled)
def halves_until_small(self, x):
    count = 0
    while x.abs().max() > 0.5:
        x = x / 2
        count += 1
        if count >= 5:
            break
    return x * count


@case(scaled, embed=lambda: nn.Embedding(4, 4), head=linear)
def greedy_with_growing_tokens(self, x):
    tokens = torch.ones(1, 1, dtype=torch.int64)
    for _ in range(20):
        logits = self.head(self.embed(tokens).sum(1).sin() + x[:1].cos())
        token = logits.argmax(-1, keepdim=True)
        tokens = torch.cat([tokens, token], 1)
        if token.item() == 3:
            break
    return tokens


@case(scaled, a=linear)
def collects_numbers(self, x):
    state, tokens = x[0], []
    while len(tokens) < 6:
        state = self.a(state) * 2
        token = state.argmax().item()
        if token == 1 and tokens:
            break
        tokens.append(token)
    return torch.tensor(tokens)


@case(scaled)
def returns_from_a_loop(self, x):
    for step in range(30):
        x = x * 0.7
        if x.norm() < 0.01:
            return x + step
    return -x


@case(scaled)
def loop_with_else(self, x):
    for _ in range(3):
        x = x - 1
        if x.max() < 0:
            break
    else:
        x = x * 10
    return x


@case(durations, {0: "n"}, {0: "n"})
def length_regulator(self, x, counts):
    frames = []
    for vector, count in zip(x, counts, strict=True):
        frames.append(vector.expand(max(int(count), 0), -1))
    return torch.cat(frames, 0)


@case(durations, {0: "n"}, {0: "n"})
def nested_loops(self, x, counts):
    frames = []
    for i, count in enumerate(counts.tolist()):
        for _ in range(count):
            frames.append(x[i])
    return torch.stack(frames)


@case(lambda: [(torch.randn(2, 3, 4), torch.randint(1, 5, (2, 3))) for _ in range(4)])
def regulates_a_batch(self, x, counts):
    rows = []
    for vectors, own in zip(x, counts, strict=True):
        frames = []
        for vector, count in zip(vectors, own, strict=True):
            frames += [vector] * int(count)
        rows.append(torch.stack(frames))
    return pad_sequence(rows, batch_first=True)


@case(lambda: [torch.rand(count) for count in (6, 1, 20)], {0: "count"})
def suppresses_neighbours(self, x):
    order, keep = x.argsort(descending=True), []
    while order.numel() > 0:
        best = order[0]
        keep.append(best)
        order = order[1:][(x[order[1:]] - x[best]).abs() > 0.1]
    return torch.stack(keep)


# Detours


@case(scaled)
def python_numbers(self, x):
    peak = float(x.abs().max())
    count = int((x > 0).sum())
    return x.clamp(max=x.mean().item()) / max(peak, 1.0) * math.exp(-peak), torch.arange(count)


@case(scaled)
def through_numpy(self, x):
    array = x.detach().cpu().numpy()
    array = np.clip(array - np.mean(array, axis=1, keepdims=True), -1, 1)
    return torch.from_numpy(np.tanh(array).astype(np.float32)) / float(array.std() + 1)


def padded():
    counts = [5, 2, 4], [1, 3, 3], [7, 7, 1]
    return [(torch.randn(3, max(each) + 1, 4), torch.tensor(each)) for each in counts]


@case(padded, TIME, None, rnn=lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True))
def packed_lstm(self, x, counts):
    packed = pack_padded_sequence(x, counts.cpu(), batch_first=True, enforce_sorted=False)
    output, (hidden, cell) = self.rnn(packed)
    return pad_packed_sequence(output, batch_first=True)[0], hidden, cell


@case(padded, TIME, None, rnn=lambda: nn.GRU(4, 3, batch_first=True))
def packed_gru(self, x, counts):
    packed = nn.utils.rnn.pack_padded_sequence(x, counts.tolist(), True, enforce_sorted=False)
    return self.rnn(packed)[1][-1]


# Sizes that an op assumes, values that no tensor holds, and less usual Python


@case(lengths, TIME, table=lambda: nn.Parameter(torch.randn(1, 6, 4)))
def resizes_positions(self, x):
    if x.shape[1] == self.table.shape[1]:
        return x + self.table
    table = F.interpolate(self.table.transpose(1, 2), size=x.shape[1], mode="linear")
    return x + table.transpose(1, 2)


@case(lengths, TIME, a=linear)
def one_step_or_many(self, x):
    batch, steps, _ = x.shape
    if steps == 1:
        x = x.view(batch, 4)
        y = self.a(x)[:, None]
    else:
        y = self.a(x).cumsum(1)
    return y.tanh()


@case(lengths, TIME, conv=lambda: nn.Conv1d(4, 4, 8))
def only_for_long_inputs(self, x):
    x = x.transpose(1, 2)
    if x.shape[2] >= 8:
        x = self.conv(x)
    return x.mean(2)


def with_past():
    sizes = (3, 5), (6, 0), (1, 2)
    return [(torch.randn(2, 1, new, 4), torch.randn(2, 1, past, 4)) for new, past in sizes]


@case(with_past, {2: "new"}, {2: torch.export.Dim("past", min=0, max=99)})
def causal_without_past(self, x, past):
    is_first = past.shape[2] == 0
    keys = torch.cat([past, x], 2)
    return F.scaled_dot_product_attention(x, keys, keys, is_causal=is_first)


@case(scaled)
def chooses_a_kernel(self, x):
    size = 3 if x.std() > 2 else 1
    return F.avg_pool1d(x[None], size, 1, size // 2)


@case(lambda: [torch.randn(n, 3) for n in (6, 2, 12)], {0: "time"})
def collapses_repeats(self, x):
    letters, previous = [], None
    for letter in x.argmax(-1).tolist():
        if letter != previous and letter != 0:
            letters.append(letter)
        previous = letter
    return torch.tensor(letters, dtype=torch.int64)


@case(scaled, cell=lambda: nn.LSTMCell(4, 4), stop=lambda: nn.Linear(4, 1))
def speaks_until_it_stops(self, x):
    frame, state, frames = x[:1], None, []
    while True:
        state = self.cell(frame, state)
        frame = state[0] * 5
        frames += [frame.squeeze(0)]
        if torch.sigmoid(self.stop(frame)) > 0.6 or len(frames) == 8:
            break
    return torch.stack(frames).transpose(0, 1)


@case(scaled, a=linear, halt=lambda: nn.Linear(4, 1))
def ponders(self, x):
    total, out = torch.zeros(3, 1), torch.zeros_like(x)
    step = 0
    while (total < 0.99).any() and step < 10:
        x = self.a(x).tanh()
        share = torch.minimum(self.halt(x).sigmoid(), 1 - total)
        total += share
        out += share * x
        step += 1
    return out, torch.tensor(step)


@case(
    lambda: [(torch.randn(n, 5, 4), torch.randint(1, 6, (n,))) for n in (3, 1, 6)],
    {0: "n"},
    {0: "n"},
)
def means_by_length(self, x, counts):
    return torch.stack([x[i, : counts[i]].mean(0) for i in range(len(x))])


@case(lambda: [torch.randn(n, 4, 6) for n in (3, 1, 5)], {0: "n"})
def each_image_alone(self, x):
    results = []
    for image in x:
        if image.mean() < 0:
            results.append(torch.zeros(6))
            continue
        results.append(image[image[:, 0] > -9].amax(0))
    return torch.stack(results)


def decoder():
    return nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8, batch_first=True), 1)


def masked():
    masks = torch.ones(3, 3).triu(1).bool(), torch.zeros(3, 3).bool()
    return [(torch.randn(2, 3, 4), mask) for mask in masks]


@case(masked, decoder=decoder)
def mask_inspected_by_torch(self, x, mask):
    return self.decoder(x, x, tgt_mask=mask)


class Clamped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            is_large = x.abs().max() > 5
        out: torch.Tensor = x
        if is_large: out = super().forward(x).clamp(-1, 1)  # fmt: skip  # noqa: E701
        return {"out": out, "twice": 2 * out}


@case(scaled, layers=lambda: nn.ModuleList(Clamped(4, 4) for _ in range(2)))
def odd_python(self, x):
    for layer in self.layers:
        x = layer(x)["twice"]
    if torch.equal(x, x.abs()):
        x = -x
    return x


@case(lengths, {1: "length"}, layer=linear)
def list_of_bounds(self, x):
    length, bounds = x.shape[1], [(0, 1)]
    for start in range(0, length, 4):
        bounds.append((start, min(length, start + 4)))
    parts = []
    for start, end in bounds:
        parts.append(self.layer(x[:, start:end]).softmax(1))
    return torch.cat(parts, 1)


@case(lengths, {1: "length"}, layer=linear)
def list_of_dicts(self, x):
    steps, hidden = [], x[:, 0]
    for t in range(x.shape[1]):
        hidden = self.layer(hidden + x[:, t]).tanh()
        steps.append({"hidden": hidden, "norm": hidden.norm()})
    return torch.stack([step["hidden"] / step["norm"] for step in steps]), steps[-1]["norm"]


@case(lengths, {1: "length"}, table=lambda: nn.Buffer(torch.arange(8.0).sin(), persistent=False))
def table_that_grows(self, x):
    if x.shape[1] > self.table.size(0):
        self.table = nn.Buffer(torch.arange(x.shape[1] + 2.0).sin(), persistent=False)
    return x + self.table.index_select(0, torch.arange(x.shape[1]))[:, None]


def with_masks():
    masks = [[1, 1, 0], [0, 1, 0]], [[0, 0, 0], [1, 1, 1], [1, 0, 1]], [[1, 1, 0]]
    return [(torch.randn(len(mask), 2, 3, 4), torch.tensor(mask).bool()) for mask in masks]


@case(with_masks, {0: "batch"}, {0: "batch"})
def attention_over_chosen_tokens(self, x, mask):
    outputs = []
    for at in range(x.shape[0]):
        tokens = x[at : at + 1, :, mask[at].nonzero().flatten()]
        attended = F.scaled_dot_product_attention(tokens, tokens, tokens)
        outputs.append(F.pad(attended, (0, 0, 0, 3 - attended.size(2))))
    return torch.cat(outputs)


@case(lambda: [torch.randn(2, length, 4) for length in (6, 2, 3, 13)], {1: "length"})
def loop_and_a_layer_that_freezes(self, x):
    weighted = torch.stack([x[:, t] * t for t in range(x.shape[1])]).sum(0)
    return weighted + nn.MaxPool1d(2)(x.transpose(1, 2)).sum(2)


def pictures_with_masks():
    sizes = (4, 6), (2, 2), (6, 4)
    pairs = zip(with_masks(), sizes, strict=True)
    return [(torch.randn(len(x), 2, *size, 4), x, mask) for (x, mask), size in pairs]


@case(pictures_with_masks, {0: "batch", 2: "height", 3: "width"}, {0: "batch"}, {0: "batch"})
def joint_attention(self, pictures, text, mask):
    patches, outputs = pictures[:, :, ::2, ::2].flatten(2, 3), []
    length = patches.size(2)
    for at in range(pictures.shape[0]):
        chosen = text[at : at + 1, :, mask[at].nonzero().flatten()]
        tokens = torch.cat([patches[at : at + 1], chosen], 2)
        attended = F.scaled_dot_product_attention(tokens, tokens, tokens)
        outputs.append(F.pad(attended, (0, 0, 0, length + 3 - attended.size(2))))
    joined = torch.cat(outputs).transpose(1, 2).flatten(2, 3)
    return joined.split_with_sizes((length, 3), 1)


@case(lambda: [torch.randn(1, 2, 4, 4) + shift for shift in (1, -1)])
def op_that_the_opset_changes(self, x):
    if x.sum() > 0:
        x = F.grid_sample(x, x.permute(0, 2, 3, 1).tanh(), align_corners=True)
    return x * 2


@case(lengths, {1: "length"}, table=lambda: nn.Buffer(torch.arange(6.0).sin(), persistent=False))
def table_written_through_data(self, x):
    table = self.table
    if x.shape[1] != 6:
        table = x.new_zeros(x.shape[1])
        table.data[:].copy_(torch.arange(x.shape[1]).sin())
    return x + table[:, None]


@case(lengths, {1: "length"})
def requirement_on_a_ratio(self, x):
    torch._check(64 / x.shape[1] > 0.001)
    return x if x.sum() > 0 else -x


@case(lengths, {1: "length"}, layer=linear)
def backwards(self, x):
    hidden, inserted, appended = x.new_zeros(2, 4), [], []
    for t in reversed(range(x.size(1))):
        hidden = torch.tanh(self.layer(hidden) + x[:, t]); inserted.insert(0, hidden)  # fmt: skip  # noqa: E702
        appended.append(hidden * t)
    sliced = torch.stack(appended[::-1], 1)
    appended.reverse()
    return torch.stack(inserted, 1), torch.stack(appended, 1), sliced


@case(lengths, {1: "length"})
def pairs_taken_apart(self, x):
    pairs = [(part.sum(1), part.amax(1)) for part in x.split(3, 1)]
    sums, tops = zip(*pairs, strict=True)
    return torch.stack(sums).mean(0) + torch.stack(tops).amin(0)


@case(lengths, {1: "length"})
def tuple_that_grows(self, x):
    states = ()
    for t in range(x.shape[1]):
        states += (x[:, t] * t,)
    return torch.hstack(states), torch.vstack(states[1:] + (states[0],))  # noqa: RUF005
