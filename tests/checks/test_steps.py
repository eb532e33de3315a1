"""Models with state. Each planted fault leaves the first call right."""

import copy
import inspect

import onnx_ir as ir
import pytest
import torch
from torch import nn

import opcheck
from opcheck import Options
from tests.files import dynamic_int8

pytestmark = pytest.mark.filterwarnings("ignore")


def traced(model, args, names=(None, None), axes=None):
    settings = {"input_names": names[0], "output_names": names[1], "dynamic_axes": axes}
    torch.onnx.export(model.eval(), args, "model.onnx", dynamo=False, **settings)
    return "model.onnx"


def changed(model, **attributes):
    other = copy.deepcopy(model)
    vars(other).update(attributes)
    return other


def lines_of(run):
    fails = [result for result in run.results if result.verdict == "fail"]
    findings = [finding for result in fails for finding in result.findings]
    places = [*(r.location for r in fails), *(p for f in findings for p in f.suspect_locations)]
    return " ".join(place.code for place in places if place)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x, seen, past):
        q, k, v = self.qkv(x).chunk(3, -1)
        present = torch.cat([past, torch.cat([k, v], -1)], 1)
        keys, values = present.chunk(2, -1)
        return x + (q @ keys.transpose(1, 2)).masked_fill(~seen, -1e4).softmax(-1) @ values, present


class Decoder(nn.Module):
    window, counts_past, order, reads_mask = 1000, True, (0, 1), True

    def __init__(self, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(90, 8)
        self.layers, self.head = nn.ModuleList([Layer(), Layer()]), nn.Linear(8, 50)
        vars(self).update(settings)

    def forward(self, input_ids, attention_mask, past):
        new, old = input_ids.shape[1], past[0].shape[1]
        queries = torch.arange(new) + old
        x = self.words(input_ids) + self.places(queries if self.counts_past else torch.arange(new))
        distance = queries[:, None] - torch.arange(old + new)
        seen = (distance >= 0) & (distance < self.window)
        seen = seen & (attention_mask[:, None] > (0 if self.reads_mask else -1))
        present = []
        for layer, at in zip(self.layers, self.order, strict=True):
            x, cache = layer(x, seen, past[at])
            present.append(cache)
        return self.head(x), present


def prompt(past=0, batch=1):
    tokens = torch.randint(50, (batch, 5), generator=torch.Generator().manual_seed(0))
    caches = [torch.randn(batch, past, 16) for _ in range(2)]
    return tokens, torch.ones(batch, past + 5, dtype=torch.int64), caches


def decoder_file(model):
    inputs = ["input_ids", "attention_mask", "past.0", "past.1"]
    lengths = dict(zip(inputs, ["new", "total", "old", "old"], strict=True))
    axes = {name: {0: "batch", 1: length} for name, length in lengths.items()}
    return traced(model, prompt(3, 2), (inputs, ["logits", "present.0", "present.1"]), axes)


@pytest.mark.slow
@pytest.mark.parametrize("past", [0, 3])
def test_a_right_decoder_passes_every_step(past):
    model = Decoder(window=48)
    report = opcheck.compare(model, prompt(past), decoder_file(model))
    steps = report.runs[0].steps
    assert (report.status, steps.count, steps.first_wrong, steps.grows) == (0, 32, None, False)
    assert steps.state == {"present.0": "past.0", "present.1": "past.1"}
    assert steps.top_token_agreement == 1 and steps.kl < 1e-6 and len(steps.errors) == 32
    report.save("log.sarif")
    assert opcheck.Report.load("log.sarif").runs[0].steps == steps


@pytest.mark.parametrize(
    ("fault", "step", "line"),
    [
        ({"counts_past": False}, 1, "self.places"),
        pytest.param({"order": (1, 0)}, 1, "torch.cat([past", marks=pytest.mark.slow),
        pytest.param({"window": 1000}, 12, "self.window", marks=pytest.mark.slow),
    ],
)
def test_the_first_wrong_step_is_placed(fault, step, line):
    model, options = Decoder(window=16), Options(probes=["example"])
    file = decoder_file(changed(model, **fault))
    [run] = opcheck.compare(model, prompt(), file, options=options).runs
    assert (run.status, run.steps.first_wrong) == (1, step)
    assert f"step {step}" in run.whole_model.message and line in lines_of(run)


@pytest.mark.slow
def test_further_runs_cross_a_window_that_the_plain_run_does_not_reach():
    model = Decoder(window=60)
    [run] = opcheck.compare(model, prompt(), decoder_file(changed(model, window=1000))).runs
    assert run.status == 1 and "self.window" in lines_of(run)


def test_a_narrow_language_model_is_held_to_a_share_of_top_tokens_with_no_inputs():
    path = dynamic_int8(decoder_file(model := Decoder()), reduce_range=True)
    options = opcheck.Options(min_agreement=0.5, probes=["example"])

    run = opcheck.compare(model, prompt(), path, options=options).runs[0]

    assert run.status == 0 and 0.5 <= run.steps.top_token_agreement <= 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.limit = nn.LSTM(4, 6), 100.0

    def forward(self, x, h, c):
        y, (h, c) = self.lstm(x, (h, c))
        return y, h, (c + 0.5).clamp(max=self.limit)


def frame():
    return torch.randn(1, 2, 4), torch.zeros(1, 2, 6), torch.zeros(1, 2, 6)


@pytest.mark.parametrize("names", [(["x", "h0", "c0"], ["y", "hn", "cn"]), (None, None)])
def test_recurrent_state_is_found_with_and_without_names(names):
    model, args = Recurrent(), frame()
    file = traced(model, args, names)
    [run] = opcheck.compare(model, args, file, options=Options(steps=9, probes=["example"])).runs
    graph = ir.load(file).graph
    wanted = {out.name: given.name for out, given in zip(graph.outputs, graph.inputs, strict=True)}
    assert (run.status, run.steps.count, run.steps.first_wrong) == (0, 9, None)
    assert run.steps.state == dict(list(wanted.items())[1:])


class Summing(nn.Module):
    gain, limit = 1.0, 1e6

    def forward(self, a, b):
        total = (b * self.gain + a.abs().mean(1, keepdim=True)).clamp(max=self.limit)
        return a * total, total


def summed():
    return torch.rand(2, 4, generator=torch.Generator().manual_seed(0)) + 1, torch.zeros(2, 1)


def test_a_fault_that_only_gathered_state_reaches():
    file = traced(changed(Summing(), limit=20.0), summed())
    [run] = opcheck.compare(Summing(), summed(), file).runs
    assert run.status == 1 and 10 < run.steps.first_wrong < 20 and "clamp" in lines_of(run)


def test_errors_that_no_single_call_shows_are_drift():
    [run] = opcheck.compare(
        Summing(), summed(), traced(changed(Summing(), gain=1.0008), summed())
    ).runs
    assert run.status == 1 and "drifts" in run.whole_model.message
    assert run.steps.first_wrong > 2 and run.steps.grows


class Chaotic(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix = nn.Linear(32, 32)

    def forward(self, x, state):
        state = (self.mix(state) * 12 + x).sin()
        return state * 2, state


def test_rounding_that_a_model_blows_up_is_no_fault():
    model, args = Chaotic(), (torch.randn(1, 32), torch.zeros(1, 32))
    [run] = opcheck.compare(
        model, args, traced(model, args), options=Options(probes=["example"])
    ).runs
    assert (run.status, run.steps.count, run.steps.first_wrong) == (0, 32, None)
    assert max(run.steps.errors) > 1e-4


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)

    def forward(self, chunk, cache):
        is_first = cache.shape[2] == 0
        joined = nn.functional.pad(chunk, (2, 0)) if is_first else torch.cat([cache, chunk], 2)
        return self.conv(joined), joined[:, :, -2:]


@pytest.mark.slow
def test_a_stream_starts_from_its_empty_cache():
    args, axes = (torch.randn(1, 4, 8), torch.randn(1, 4, 2)), {"cache": {2: "cached"}}
    settings = {"dynamo": False, "input_names": ["chunk", "cache"], "dynamic_axes": axes}
    [run] = opcheck.check(Streaming().eval(), args, **settings).runs
    assert (run.status, run.steps.first_wrong) == (1, 0)


@pytest.mark.slow
def test_an_export_is_followed_and_mended():
    from onnxscript import opset18 as op

    def clamp(self, min=None, max=None):
        return op.Min(self, op.CastLike(20.0, self))

    table = {"custom_translation_table": {torch.ops.aten.clamp.default: clamp}}
    options = Options(probes=["example"])
    [run] = opcheck.check(Summing().eval(), summed(), options=options, **table).runs
    assert run.status == 1 and run.steps.first_wrong > 10 and "clamp" in lines_of(run)
    [run] = opcheck.fix(Summing().eval(), summed(), "fixed.onnx", options=options, **table).runs
    assert (run.status, run.steps.count, run.steps.first_wrong) == (0, 32, None)


@pytest.mark.slow
def test_an_exported_decoder_passes():
    shapes = {1: "new"}, {1: "total"}, [{1: "old"}] * 2
    [run] = opcheck.check(Decoder().eval(), prompt(3, 2), dynamic_shapes=shapes).runs
    assert (run.status, run.steps.count, run.steps.first_wrong) == (0, 32, None)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, t: x * t.sigmoid(), [(2, 4), (2, 1)]),
        (lambda condition, x: x + condition.sum(), [(3,), (2, 4)]),
        (lambda x, skip: (x + skip, x * skip), [(2, 4), (2, 4)]),
        (lambda hidden_states, mask: (hidden_states * mask, mask), [(2, 4), (2, 1)]),
    ],
)
def test_an_output_that_merely_has_the_shape_of_an_input_is_no_state(function, shapes):
    args, names = tuple(map(torch.randn, shapes)), list(inspect.signature(function).parameters)
    file = traced(Function(function), args, (names, [f"{names[0]}_out"]))
    [run] = opcheck.compare(
        Function(function), args, file, options=Options(probes=["example"])
    ).runs
    assert (run.status, run.steps) == (0, None)


def test_state_can_be_told_and_turned_off():
    model, args = Function(lambda x, y: (x + y, x * y)), (torch.randn(2, 4), torch.randn(2, 4))
    file = traced(model, args, (["x", "y"], ["sum", "product"]))

    def steps(state, model=model, args=args):
        options = Options(state=state, steps=3, probes=["example"])
        return opcheck.compare(model, args, file, options=options).runs[0].steps

    assert steps({"sum": "y"}).state == {"sum": "y"}
    with pytest.raises(opcheck.InputError, match="product"):
        steps({"prodcut": "y"})
    traced(Summing(), summed())
    assert steps({}, Summing(), summed()) is None


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(2, 4))

    def forward(self, x):
        self.level = 0.9 * self.level + x
        return self.level


@pytest.mark.parametrize(("kept", "first_wrong"), [(1.0, None), (0.5, 1)])
def test_state_that_only_the_file_makes_explicit(kept, first_wrong):
    explicit = Function(lambda x, level: ((new := 0.9 * level + x), new * kept))
    x = torch.randn(2, 4)
    model = ir.load(traced(explicit, (x, torch.ones(2, 4)), (["x", "level"], ["y", "level.next"])))
    model.graph.inputs[1].const_value = ir.tensor(torch.ones(2, 4).numpy(), name="level")
    model.graph.register_initializer(model.graph.inputs[1])
    ir.save(model, "model.onnx")
    [run] = opcheck.compare(Remembering(), (x,), "model.onnx").runs
    assert (run.status, run.steps.count) == (int(bool(first_wrong)), 32)
    assert run.steps.first_wrong == first_wrong and run.steps.state == {"level.next": "level"}
    assert not first_wrong or "0.9 * self.level" in lines_of(run)
