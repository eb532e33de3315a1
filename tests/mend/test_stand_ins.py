"""Calls that capture refuses, loses or fixes a size in."""

import pytest
import torch

from tests.mend.test_fix import assert_right, changes, fix
from tests.mend.test_fix_means import dynamic
from tests.support import randn

pytestmark = pytest.mark.slow


def test_linspace_keeps_its_length_dynamic():
    def model(x):
        return x + torch.linspace(-1, 1, x.shape[1])

    assert fix(model, randn(2, 7), export=dynamic(1)).ok
    assert_right(model, randn(2, 1))
    assert_right(model, randn(2, 30))


def test_a_pooling_layer_keeps_its_length_dynamic():
    def model(x):
        return torch.nn.MaxPool1d(3, 2, 1)(x)

    assert fix(model, randn(2, 3, 12), export=dynamic(2)).ok
    assert_right(model, randn(2, 3, 1))
    assert_right(model, randn(2, 3, 31))


def test_ctc_loss_follows_its_lengths():
    def model(scores, *labels):
        return torch.nn.CTCLoss()(scores.log_softmax(2), *labels)

    labels = torch.tensor([[1, 2, 2, 3], [4, 4, 1, 1]])
    assert fix(model, randn(12, 2, 5), labels, torch.tensor([12, 9]), torch.tensor([4, 2])).ok
    assert_right(model, randn(12, 2, 5) * 2, labels, torch.tensor([7, 12]), torch.tensor([1, 4]))


def test_a_write_through_data_is_followed():
    def model(x):
        y = x * 2
        y.data[:, 0] = 0
        return y + 1

    report = fix(model, randn(3, 4))
    assert report.ok and all(".data" in change.done for change in changes(report))
    assert_right(model, randn(3, 4) + 1)


def test_bits_are_read_as_another_dtype():
    def model(x):
        return (x.view(torch.int32) & -256).view(torch.float32)

    assert fix(model, randn(3, 4), export=dynamic(0)).ok
    assert_right(model, randn(5, 4) * 1e30)


def test_float16_is_compared_with_a_rank_0_tensor_as_in_pytorch():
    class Levels(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("limit", torch.tensor(0.1))

        def forward(self, x):
            return x.clamp(max=0.1) >= self.limit, x.max().clamp(max=0.1) == 0.1

    x = randn(40).abs().half()
    assert fix(Levels(), x).ok
    assert_right(Levels(), x)


def test_a_node_in_the_users_own_cond_gets_the_files_opset():
    def sampled(x):
        return torch.nn.functional.grid_sample(x, x.permute(0, 2, 3, 1), align_corners=True)

    def model(x):
        return torch.cond(x.sum() > 0, sampled, torch.neg, (x,))

    assert fix(model, randn(1, 2, 4, 4) + 1).ok
    assert_right(model, randn(1, 2, 4, 4) + 0.7)
