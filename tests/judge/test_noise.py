"""Random models: both sides get the same noise, and each random op's law is tested by itself."""

import onnx
import onnxruntime
import pytest
import torch
from onnxscript import opset20 as op
from torch import nn
from torch.nn import functional

import opcheck
from opcheck.judge.distribution import compare_laws, compare_spreads
from opcheck.judge.outcome import Differs
from opcheck.results import rules
from tests.support import aten, check, fails, randn

slow = pytest.mark.slow
QUIET = opcheck.Options(reproductions=False)


def vae(hidden):
    mean, log_variance = hidden.chunk(2, -1)
    return (mean + torch.randn_like(mean) * (log_variance / 2).exp()).repeat(1, 2)


def diffusion(hidden):
    for scale in (0.9, 0.5):
        hidden = hidden * scale + torch.randn(hidden.shape) * (1 - scale)
    return hidden + torch.randint(0, 10, (hidden.shape[0], 1))


def sampled(hidden):
    return hidden.gather(1, torch.multinomial(hidden.softmax(-1), 16, replacement=True))


def in_a_branch(hidden):
    return torch.cond(hidden.sum() < 1e9, lambda h: h + torch.rand_like(h), torch.neg, (hidden,))


NOISES = {
    "vae": vae,
    "diffusion": diffusion,
    "gumbel softmax": lambda hidden: functional.gumbel_softmax(hidden, hard=True) + hidden,
    "multinomial": sampled,
    "shuffle": lambda hidden: hidden.gather(1, torch.rand_like(hidden).argsort(1)),
    "mask": lambda hidden: hidden * torch.empty_like(hidden).bernoulli_(0.7),
    "branch": in_a_branch,
}


class Noisy(nn.Module):
    def __init__(self, noise, fault=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.noise = nn.Linear(16, 16), nn.Linear(16, 8), noise
        self.fault = fault
        self.eval()

    def forward(self, x):
        hidden = self.first(x) * (1 + self.fault * torch.onnx.is_in_onnx_export())
        return self.last(self.noise(hidden))


BATCH = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)}


def exported(model, path="model.onnx", **settings):
    torch.onnx.export(model, (randn(4, 16),), path, verbose=False, **BATCH, **settings)
    return path


def compared(model, path):
    return opcheck.compare(model, (randn(4, 16),), path, options=QUIET)


@pytest.mark.parametrize(
    "name", [name if name == "vae" else pytest.param(name, marks=slow) for name in NOISES]
)
def test_a_right_file_passes_and_a_small_fault_behind_the_noise_is_placed(name):
    model, path = Noisy(NOISES[name]), exported(Noisy(NOISES[name]))
    right = compared(model, path)
    model.first.weight.data *= 1.02
    wrong = compared(model, path)

    assert (right.status, right.runs[0].whole_model.verdict) == (0, "pass"), right
    assert wrong.status == 1
    assert [result.module for result in fails(wrong)] == ["first"]


@slow
@pytest.mark.parametrize("name", NOISES)
def test_check_sees_through_the_noise_too(name):
    right = check(Noisy(NOISES[name]), randn(4, 16), export=BATCH)
    wrong = check(Noisy(NOISES[name], fault=0.02), randn(4, 16))

    assert (right.status, right.runs[0].whole_model.verdict) == (0, "pass"), right
    assert rules.RANDOM.id not in {result.rule_id for result in right.results}
    assert fails(wrong, "model")[0].stage == "capture"


@slow
def test_a_file_whose_length_is_random_matches_itself():
    model = Noisy(lambda hidden: hidden[torch.rand(hidden.shape[0]) < 0.5])

    assert opcheck.compare(path := exported(model), (randn(4, 16),), path).status == 0
    assert compared(model, path).status == 0


@slow
def test_one_draw_that_serves_as_two_is_found():
    def twice(hidden):
        first = torch.randn_like(hidden)
        return (
            hidden + first + (first if torch.onnx.is_in_onnx_export() else torch.randn_like(first))
        )

    model = Noisy(twice)
    model.last = nn.Linear(16, 256)
    report = opcheck.compare(model, (randn(64, 16),), exported(model), options=QUIET)

    assert report.runs[0].whole_model.findings[0].symptom == "has another distribution"


@slow
@pytest.mark.parametrize(("scale", "status"), [(-1.0, 4), (1.1, 1)])
def test_a_translation_that_uses_the_noise_in_its_own_way_is_judged_by_its_law(scale, status):
    def randn_like(self, pin_memory: bool = False):
        return op.RandomNormalLike(self) * scale

    report = check(Noisy(vae), randn(4, 16), table={aten.randn_like.default: randn_like})

    assert report.status == status
    assert [result.op for result in fails(report)] == ["aten.randn_like.default"] * (status == 1)


@slow
def test_fix_mends_a_fault_behind_noise():
    table = {aten.exp.default: lambda x: op.Exp(x) * 1.02}
    settings = {"options": QUIET, "custom_translation_table": table}

    report = opcheck.fix(Noisy(vae), (randn(4, 16),), "fixed.onnx", **settings)

    assert report.status == 0
    assert "RandomNormalLike" in {node.op_type for node in onnx.load("fixed.onnx").graph.node}
    assert compared(Noisy(vae), "fixed.onnx").status == 0


LAWS = {
    "normal": (lambda shape: torch.randn(shape), lambda shape: torch.randn(shape) * 1.05),
    "shifted": (lambda shape: torch.rand(shape), lambda shape: torch.rand(shape) + 0.02),
    "one for all": (lambda s: torch.randn(s), lambda s: torch.randn(s[0], 1).expand(s)),
    "inverted": (
        lambda shape: torch.rand(shape) < torch.linspace(0, 1, shape[1]),
        lambda shape: torch.rand(shape) > torch.linspace(0, 1, shape[1]),
    ),
}


@pytest.mark.parametrize(("right", "wrong"), LAWS.values(), ids=LAWS)
def test_a_law_is_told_from_one_like_it(right, wrong):
    torch.manual_seed(0)
    shape = (32, 2048)

    assert not isinstance(compare_laws(0, right(shape), right(shape)), Differs)
    assert isinstance(compare_laws(0, wrong(shape), right(shape)), Differs)


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize("chance", [0.003, 0.05, 0.5])
def test_rare_events_raise_no_alarm(size, chance):
    torch.manual_seed(0)
    for actual, expected in (torch.rand(10, 2, 16, size) < chance).float():
        assert not isinstance(compare_spreads(0, actual, expected), Differs)
        assert not isinstance(compare_laws(0, actual, expected), Differs)


def written(text, opset=18):
    header = f'<ir_version: 8, opset_import: ["": {opset}]> g (float[N,16] x) => (float[N,16] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {text} }}"), "model.onnx")
    return "model.onnx"


@slow
@pytest.mark.parametrize(
    ("text", "opset", "status"),
    [
        ("n = RandomUniform<shape=[16], low=-2.0, high=5.0>() y = Add(x, n)", 11, 0),
        ("n = RandomNormalLike<mean=3.0, scale=0.5>(x) y = Mul(x, n)", 13, 0),
        ("n = Multinomial<sample_size=16>(x) y = Cast<to=1>(n)", 18, 0),
        ("n = RandomNormalLike(x) y = Add(x, n)", 9, 4),
    ],
    ids=["uniform", "normal", "multinomial", "too old to share noise"],
)
def test_each_random_op_of_onnx_against_itself(text, opset, status):
    path = written(text, opset)

    assert opcheck.compare(path, (randn(4, 16),), path, options=QUIET).status == status


@slow
def test_a_kernel_that_draws_from_another_law_is_found():
    path = written("p = Sigmoid(x) y = Bernoulli(p)")
    [drawn] = onnxruntime.InferenceSession(path).run(None, {"x": torch.full((99, 16), 3.0).numpy()})
    if drawn.mean() > 0.5:
        pytest.skip("upstream has fixed it")

    [result] = fails(opcheck.compare(path, (randn(4, 16),), path, options=QUIET), "model")

    assert (result.stage, result.findings[0].symptom) == ("runtime", "has another distribution")
    assert check(torch.bernoulli, torch.tensor([0.45, 0.5])).status == 1


@pytest.mark.parametrize("size", [2, 3, 16, 100, 700])
def test_the_runtimes_dropout_has_pytorchs_law(size):
    text = "r = Constant<value=float {0.5}>() t = Constant<value=bool {1}>() y = Dropout(x, r, t)"
    session, x = onnxruntime.InferenceSession(written(text)), torch.ones(size // 16 + 1, 16)
    draws = [torch.from_numpy(session.run(None, {"x": x.numpy()})[0]) for _ in range(256)]
    actual = torch.stack(draws).flatten(1)[:, :size]
    torch.manual_seed(0)

    assert not isinstance(
        compare_laws(0, actual, functional.dropout(torch.ones(256, size))), Differs
    )
