"""A cure has to be fit to ship at sizes far past the example's."""

import time
from unittest import mock

import pytest
import torch

from opcheck.mend import call_search
from opcheck.mend.means.proposal import Proposal
from tests.mend.test_fix import assert_right, changes, fix
from tests.mend.test_fix_means import dynamic, stock
from tests.support import aten, op, randn

pytestmark = pytest.mark.slow


def test_a_clearly_faster_cure_wins_over_a_smaller_one():
    def backwards(x):
        return torch.arange(x.shape[0] - 1, -1, -1)

    def by_pairs(x, dims):
        return (backwards(x).unsqueeze(1) == torch.arange(x.shape[0])).float() @ x

    def by_gather(x, dims):
        for _ in range(10):
            x = x.neg().relu() - x.relu()
        return x.index_select(0, backwards(x))

    tiers = ((lambda fault: [Proposal("pairs", by_pairs), Proposal("gather", by_gather)],),)
    wrong = stock(aten.flip.default, lambda self, dims: op.Identity(self))
    with wrong, mock.patch.object(call_search, "TIERS", tiers):
        [change] = changes(fix(lambda x: x.flip(0), randn(5), export=dynamic(0)))
    assert change.done == "Gather" and change.timed_on > 10_000


def test_isin_needs_no_memory_for_all_pairs():
    sizes = {0: torch.export.Dim.DYNAMIC}
    args = torch.arange(20) * 3, torch.arange(12) * 2
    assert fix(torch.isin, *args, export={"dynamic_shapes": ((sizes, sizes),)}).ok
    start = time.process_time()
    assert_right(torch.isin, *torch.randint(10**6, (2, 200_000)))
    assert time.process_time() - start < 5


def test_the_slowdown_is_reported():
    report = fix(lambda x: x.cummax(0), randn(20), export=dynamic(0))
    assert changes(report)[0].slowdown > 1 and "times as long as PyTorch's op" in str(report)
    assert_right(lambda x: x.cummax(0), randn(100_000).cumsum(0))
