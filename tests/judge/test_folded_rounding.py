"""Float16 convolutions, whose batch norms the optimizer folds and whose ReLUs hide movement."""

import pytest
import torch
from torch import nn

from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs
from tests.support import check, randn


class Convolutions(nn.Sequential):
    def __init__(self, seed, fault=0.0):
        torch.manual_seed(seed)
        layers = []
        for inputs, outputs in [(3, 32), *[(32, 32)] * 7, (32, 512)]:
            norm = nn.BatchNorm2d(outputs, momentum=None)
            norm.weight.data.uniform_(0.5, 1.5)
            norm.bias.data.normal_(0, 0.5)
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), norm, nn.ReLU6()]
        super().__init__(*layers)
        self.fault = fault
        with torch.no_grad():
            self(randn(16, 3, 8, 8))

    def forward(self, x):
        return super().forward(x) * (1 + self.fault * torch.onnx.is_in_onnx_export())


def verdict(model):
    return check(model.half(), randn(2, 3, 8, 8).half()).runs[0].whole_model.verdict


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(6), 40, 78])
def test_a_folded_batch_norm_is_no_fault(seed):
    assert verdict(Convolutions(seed)) == "pass"


@pytest.mark.slow
def test_a_small_fault_behind_folded_batch_norms_is_found():
    assert verdict(Convolutions(0, fault=0.03)) == "fail"


@pytest.mark.parametrize(
    ("leavers", "distance", "is_wrong"), [(3, 0.015, False), (3, 0.1, True), (40, 0.015, True)]
)
def test_zeros_of_a_relu_may_move_as_far_and_as_often_as_others_do(leavers, distance, is_wrong):
    expected = torch.zeros(2, 200, dtype=torch.float16)
    expected[:, 100:] = 1
    rounded_otherwise, actual = expected.clone(), expected.clone()
    rounded_otherwise[0, :4] = 0.01
    actual[1, 50 : 50 + leavers] = distance

    outcome = OutputJudge([expected], lambda: [[rounded_otherwise]]).compare([actual])

    assert isinstance(outcome, Differs) == is_wrong


@pytest.mark.parametrize(("distance", "is_wrong"), [(0.008, False), (0.1, True)])
def test_a_small_sum_may_move_as_far_as_its_larger_neighbours(distance, is_wrong):
    expected = randn(8, 64, 64).relu()
    expected[0, 0] = torch.eye(64)[0] / 100
    moves = 0.005 * randn(4, 8, 64, 64) * (expected > 0)
    moves[:, 0, 0, 0] = 0.0005  # By chance, as one in some thousands does.
    actual = expected.clone()
    actual[0, 0, 0] += distance

    runs = [[expected + sign * move] for move in moves for sign in (1, -1)]

    assert isinstance(OutputJudge([expected], lambda: runs).compare([actual]), Differs) == is_wrong


@pytest.mark.parametrize(
    ("leavers", "by", "is_right"), [(1, 0.15, True), (4, 0.15, False), (1, 0.5, False)]
)
def test_one_element_may_leave_a_bound_as_far_as_those_beside_it_move(leavers, by, is_right):
    expected = torch.linspace(0.5, 6.1, 512).clamp(max=6).half()
    rounded_otherwise = expected - 0.1 * ((expected > 5.8) & (expected < 6))
    actual = expected.clone()
    actual[-leavers:] -= by

    outcome = OutputJudge([expected], lambda: [[rounded_otherwise]]).compare([actual])

    assert isinstance(outcome, Differs) != is_right
