"""Hidden state becomes inputs and outputs. Each file is run in a loop, without opcheck."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn

from tests.mend.test_fix import fix
from tests.support import randn

slow = pytest.mark.slow


class Buffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 2, 3)
        self.register_buffer("tail", torch.ones(2, 3, 2))

    def forward(self, x):
        joined = torch.cat([self.tail, x], -1)
        self.tail.copy_(joined[..., -2:])
        return self.conv(joined)


class Parameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 5, batch_first=True)
        self.memory = nn.Parameter(torch.zeros(1, 2, 5), requires_grad=False)

    def forward(self, x):
        out, memory = self.gru(x, self.memory)
        self.memory.data = memory.detach()
        return out


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.hidden, self.last = nn.LSTM(4, 5, batch_first=True), None, None

    def forward(self, x):
        self.last, self.hidden = self.lstm(x, self.hidden)
        return self.last


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = None

    def forward(self, x):
        self.keys = x if self.keys is None else torch.cat([self.keys, x], 1)
        return (x @ self.keys.mT).softmax(-1) @ self.keys


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = 0

    def forward(self, x):
        self.step += 1
        return x / self.step


@pytest.mark.parametrize(
    ("model", "export", "state"),
    [
        (Buffer, {}, ["tail"]),
        pytest.param(Buffer, {"dynamic_shapes": {"x": {2: "time"}}}, ["tail"], marks=slow),
        pytest.param(Parameter, {"dynamo": False, "input_names": ["x"]}, ["memory"], marks=slow),
        pytest.param(Lazy, {"dynamic_shapes": ({0: "b"},)}, ["hidden.0", "hidden.1"], marks=slow),
        pytest.param(lambda: nn.Sequential(Growing(), nn.Tanh()), {}, ["0.keys"], marks=slow),
        pytest.param(Counter, {}, ["step"], marks=slow),
    ],
)
def test_the_file_follows_the_module_call_after_call(model, export, state):
    torch.manual_seed(0)
    fresh = copy.deepcopy(module := model().eval())
    report = fix(module, randn(2, 3, 4), export={"output_names": ["y"], **export})
    assert report.ok, str(report)

    session = onnxruntime.InferenceSession("fixed.onnx")
    [given], feeds = session.get_inputs(), {}
    assert [each.name for each in session.get_overridable_initializers()] == state
    assert [each.name for each in session.get_outputs()] == ["y", *(f"{n}.next" for n in state)]
    shape = [size if isinstance(size, int) else 5 for size in given.shape]
    for x in torch.randn(6, *shape):
        y, *later = session.run(None, {given.name: x.numpy(), **feeds})
        feeds = dict(zip(state, later, strict=True))
        torch.testing.assert_close(torch.from_numpy(y), fresh(x).detach())


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x)
        return torch.stack(self.seen).mean(0)


class FirstIsCopied(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = None

    def forward(self, x):
        self.mean = x if self.mean is None else 0.9 * self.mean + 0.1 * x
        return self.mean


@slow
@pytest.mark.parametrize(("model", "why"), [(History, "same tensors"), (FirstIsCopied, "wrong")])
def test_state_that_no_file_can_hold_is_refused_with_the_reason(model, why):
    report = fix(model(), randn(2, 3))
    [attempt] = report.runs[0].mending.unmended
    assert report.status == 1 and why in attempt.refused["given its state as inputs and outputs"]
