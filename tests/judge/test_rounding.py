"""A module that is run under a disturbance: all that rounding may change does, and nothing else."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs, Match
from opcheck.judge.rounding import DISTURBED_RUNS, other_roundings
from tests import files
from tests.support import Function, fails, randn


def runs_of(function, *args, computed_in=None):
    with torch.no_grad():
        runs = list(other_roundings(lambda: function(*map(torch.clone, args)), computed_in))
    assert len(runs) == DISTURBED_RUNS
    return runs


def through_a_view(x):
    x[:, 1:].mul_(1.1).sigmoid_()
    return x


def into_out(x):
    out = torch.zeros(0)
    torch.add(x, 0.1, out=out)
    return out


def in_a_branch(x):
    return torch.ops.higher_order.cond(x.sum() < 99, lambda y: (y.exp(),), lambda y: (-y,), (x,))[0]


@pytest.mark.parametrize(
    "function",
    [
        through_a_view,
        into_out,
        in_a_branch,
        lambda x: x.addmm_(x.clone(), x.t().clone()),
        lambda x: torch.fft.ifft(torch.fft.fft(x) * 1.1).real,
        lambda x: torch.view_as_real(x.to(torch.complex64) @ x.to(torch.complex64)),
        lambda x: functional.batch_norm(x, torch.zeros(8), torch.ones(8), training=True),
        lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3),
        lambda x, lstm=nn.LSTM(8, 8): lstm(x)[0],  # noqa: B008
        lambda x: (torch.eye(8).to_sparse() @ x).tanh(),
    ],
)
def test_each_kind_of_op_moves_in_its_last_digits(function):
    x = randn(8, 8)
    with torch.no_grad():
        calm = function(x.clone())

    unrounded, *pushed = runs_of(function, x)

    assert not any(torch.equal(run, calm) for run in pushed)
    for run in (unrounded, *pushed):
        torch.testing.assert_close(run, calm, rtol=1e-4, atol=1e-4)


def test_the_first_run_rounds_nothing_on_the_way_but_shows_the_model_its_own_dtype():
    def total(x):
        for _ in range(100):
            x[1:].add_(torch.finfo(x.dtype).eps / 4)
        return x * 60_000 * 4 / 240_000

    x = torch.ones(2, dtype=torch.float16)

    assert total(x.clone()).isinf().all()
    assert runs_of(total, x)[0].tolist() == [1, 1 + 25 * 2**-10]


def test_no_run_flips_a_choice_on_the_inputs_themselves():
    x = torch.tensor([0.1, 0.3], dtype=torch.float16)

    assert all(runs_of(lambda x: x.to(copy=True)[0] == 0.1, x))
    assert not all(runs_of(lambda x: (x / 3)[0] == (x / 3)[0].item(), x))


def test_ties_and_stale_memory_change():
    winners = runs_of(lambda x: x.topk(1).indices.item(), torch.ones(5))
    firsts = runs_of(lambda x: x.argsort()[0].item(), torch.ones(5))
    stable = runs_of(lambda x: x.argsort(stable=True)[0].item(), torch.ones(5))
    stale = runs_of(lambda x: torch.empty_like(x)[0].item(), torch.ones(5))

    assert set(winners[1:]) == set(firsts[1:]) == {0, 4}
    assert set(stable) == {0}
    assert len(set(stale[1:])) == 2


def test_no_run_draws_other_random_numbers():
    def noisy(x):
        torch.manual_seed(0)
        return x.exp() + torch.randn_like(x) + torch.rand_like(x)

    for run in runs_of(noisy, randn(8)):
        torch.testing.assert_close(run, noisy(randn(8)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("fault", "kind"), [(0.0, Match), (0.03, Differs)])
def test_a_float32_model_stands_for_its_float16_copy(fault, kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32))
    model.append(nn.Softmax(-1)).requires_grad_(False)
    model[3].weight *= 10
    x = randn(16, 32)
    runs = runs_of(lambda x: [model(x)], x, computed_in=torch.float16)
    judge = OutputJudge([model(x)], lambda: runs)
    model[3].weight *= 1 + fault

    assert isinstance(judge.compare([model.half()(x.half()).float()]), kind)


def test_a_top_k_in_any_order_hides_no_fault_behind_a_sum_over_it():
    def summed(factor):
        return Function(lambda x: x.topk(2, sorted=False)[0].sum(-1) * factor)

    x = randn(9, 8)

    assert files.compare(summed(1), (x,), files.traced(summed(1), (x,))).status == 0
    assert files.compare(summed(1), (x,), files.traced(summed(1.02), (x,))).status == 1


@pytest.mark.slow
@pytest.mark.parametrize("part", [0, 1])
def test_another_order_of_an_unsorted_top_k_is_no_fault_of_a_file(part):
    model, x = Function(lambda x: x.topk(7, sorted=False)[part]).eval(), randn(4, 50)
    torch.onnx.export(model, (x,), "model.onnx")

    assert not fails(report := files.compare(model, (x,), "model.onnx")) and report.status != 1
