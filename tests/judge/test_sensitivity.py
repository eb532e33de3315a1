"""Whole-model faults of falling size, in each dtype. With -s it prints the smallest caught."""

import pytest
import torch

from tests.support import check, fails

SHARES = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
PLACES = ("output", "one channel", "one layer")
SMALLEST_CAUGHT = {
    torch.float32: (0.005, 0.005, 0.005),
    torch.float16: (0.02, 0.02, 0.05),
    torch.bfloat16: (0.1, 0.2, 0.2),
}


class Block(torch.nn.Module):
    """ONNX Runtime has no bfloat16 kernels, so each layer computes in float32 and stores narrow."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(64)
        self.up, self.down = torch.nn.Linear(64, 128), torch.nn.Linear(128, 64)

    def forward(self, x, factor):
        def stored(value):
            return value.to(x.dtype).float()

        hidden = stored(torch.nn.functional.gelu(stored(self.up(stored(self.norm(x.float()))))))
        return (x.float() + stored(self.down(hidden) * 3) * factor).to(x.dtype)


class Planted(torch.nn.Module):
    def __init__(self, place, share):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(4))
        self.place, self.share = place, share

    def forward(self, x):
        share = self.share * torch.onnx.is_in_onnx_export()
        for index, block in enumerate(self.blocks):
            x = block(x, 1 + share * (self.place == "one layer" and index == 1))
        wrong = {"output": 1, "one channel": torch.arange(64) == 7}.get(self.place, 0)
        return (x.float() * (1 + share * wrong)).to(x.dtype)


def verdict(dtype, place, share):
    x = torch.randn(32, 64, generator=torch.Generator().manual_seed(1)).to(dtype)
    report = check(Planted(place, share), x, probes=["example"])
    assert not fails(report)
    return report.runs[0].whole_model.verdict


@pytest.mark.slow
@pytest.mark.parametrize("dtype", SMALLEST_CAUGHT, ids=str)
def test_the_smallest_fault_that_is_caught(dtype):
    assert verdict(dtype, "output", 0.0) == "pass"
    for place, promised in zip(PLACES, SMALLEST_CAUGHT[dtype], strict=True):
        smallest = None
        for share in (share for share in SHARES if share <= promised):
            if verdict(dtype, place, share) != "fail":
                break
            smallest = share
        print(f"{dtype}, {place}: {smallest}")
        assert smallest is not None
