"""What saves time on large tensors and models changes no verdict."""

import math

import pytest
import torch

from opcheck.judge import shortcuts
from tests.support import WRONG_GELU, check, fails, randn

SHORTCUTS = [shortcuts.within_share_of_rms, shortcuts.within_share_of_each]
SIZE = 200_001


@pytest.mark.parametrize("passes", SHORTCUTS)
@pytest.mark.parametrize("position", [0, 65_536, SIZE - 1])
@pytest.mark.parametrize("wrong", [2.01, math.nan, math.inf])
def test_a_shortcut_sees_one_wrong_element_on_either_side(passes, position, wrong):
    right = torch.full([SIZE], 2.0)
    spoiled = right.clone()
    spoiled[position] = wrong

    assert passes(right * 1.0005, right, 1e-3)
    assert not passes(spoiled, right, 1e-3)
    assert not passes(right, spoiled, 1e-3)


@pytest.mark.parametrize("passes", SHORTCUTS)
def test_a_mask_widens_no_shortcut(passes):
    masked = torch.ones(SIZE)
    masked[0] = torch.finfo().min

    assert not passes(masked + 1, masked, 1e-3)


class Heavy(torch.nn.Module):
    """Heavy enough for the whole model to get a worker of its own."""

    def __init__(self, doubles_in_export):
        super().__init__()
        self.linear = torch.nn.Linear(3000, 3000, bias=False)
        self.doubles_in_export = doubles_in_export

    def forward(self, x):
        y = torch.nn.functional.gelu(self.linear(x))
        return y * 2 if self.doubles_in_export and torch.compiler.is_exporting() else y


@pytest.mark.slow
def test_runs_made_ahead_go_with_their_own_inputs():
    right = check(Heavy(False), randn(32, 3000))
    wrong = check(Heavy(True), torch.zeros(32, 3000))

    assert right.ok and all(result.verdict == "pass" for result in right.results)
    [model] = fails(wrong, "model")
    assert [finding.trigger for finding in model.findings] == ["with other values"]


@pytest.mark.slow
def test_a_wrong_node_with_a_large_output_is_found():
    report = check(Heavy(False), randn(32, 3000), table=WRONG_GELU)

    assert [result.node for result in fails(report)] == ["gelu"]
