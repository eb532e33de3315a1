"""Feature maps behind a ReLU, whose faint channels no share of their own scale can judge."""

import pytest
import torch
from torch import nn

from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import MATCH, Differs
from tests.support import check, randn


class Backbone(nn.Sequential):
    """Each channel's largest value is just above 0."""

    def __init__(self, fault=0.0):
        torch.manual_seed(0)
        convolutions = [nn.Conv2d(64, 64, 3, padding=1) for _ in range(4)]
        super().__init__(*convolutions)
        self.fault = fault
        with torch.no_grad():
            self[-1].bias -= super().forward(X).amax((0, 2, 3)) - torch.logspace(-6, 0, 64)

    def forward(self, x):
        features = super().forward(x).relu()
        features[:, 40] *= 1 + self.fault * torch.onnx.is_in_onnx_export()
        return features


X = randn(1, 64, 8, 8)


def test_a_right_backbone_needs_no_costly_run_of_the_reference(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCHECK_DEBUG", str(log := tmp_path / "debug.txt"))

    report = check(Backbone(), X, probes=["example"])

    assert report.ok and report.runs[0].excuses
    assert "first_calls" in log.read_text() and "disturbed" not in log.read_text()


def test_a_small_fault_in_a_faint_channel_is_found():
    assert check(Backbone(fault=0.01), X).status == 1


@pytest.mark.parametrize(
    ("cheap", "costly", "is_right"), [(1, 0, True), (0, 1, True), (0, 0, False)]
)
def test_the_cheap_run_may_excuse_an_error_but_never_proves_one(cheap, costly, is_right):
    expected = torch.ones(16, 16) * torch.logspace(-6, 0, 16)
    error = 1e-7 * randn(16, 16)

    outcome = OutputJudge(
        [expected], lambda: [[expected - costly * error]], lambda: [[expected - cheap * error]]
    ).compare([expected + error])

    assert outcome == MATCH if is_right else isinstance(outcome, Differs)
