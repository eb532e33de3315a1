"""Properties of small random graphs."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnxscript import opset20 as op
from torch.nn import functional

import opcheck
from tests.support import aten, check, fails

STEPS = {
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "sub": lambda x, y: x - y.flip(-1),
    "matmul": lambda x, y: x @ y.transpose(-1, -2) @ x,
    "softmax": lambda x, y: x.softmax(-1),
    "layer_norm": lambda x, y: functional.layer_norm(x + y, x.shape[-1:]),
    "gelu": lambda x, y: functional.gelu(x),
    "relu": lambda x, y: x.relu(),
    "centre": lambda x, y: x - x.mean(-1, keepdim=True),
    "cumsum": lambda x, y: x.cumsum(0),
    "where": lambda x, y: torch.where(x > y, x, y * 2),
    "sort": lambda x, y: x.gather(-1, y.argsort(dim=-1)),
}
graphs = st.tuples(
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 9)), min_size=1, max_size=6),
    st.lists(st.integers(1, 9), min_size=2, max_size=3),
    st.sampled_from([torch.float32, torch.float16]),
    st.integers(0, 1000),
)
quick = settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def checked(graph, tanh_after=None, table=None):
    steps, shape, dtype, seed = graph

    def run(x):
        values = [x]
        for index, (name, other) in enumerate(steps):
            value = STEPS[name](values[-1], values[other % len(values)])
            values.append(value.tanh() if index == tanh_after else value)
        return values[1:]

    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
    report = check(run, x, table=table, seed=seed)
    report.save("log.sarif")
    assert opcheck.Report.load("log.sarif") == report
    return report


@pytest.mark.slow
@quick
@given(graphs)
def test_a_right_translation_never_fails(graph):
    report = checked(graph)

    assert [result.message for result in report.results if result.verdict == "fail"] == []
    assert report.runs[0].coverage == 1
    assert report.runs[0].whole_model.reason in (None, "ill-conditioned")


@pytest.mark.slow
@quick
@given(graphs, st.integers(0, 5), st.sampled_from([1.001, 0.999, 1.1, -1.0]))
def test_a_planted_fault_above_rounding_always_fails(graph, position, factor):
    table = {aten.tanh.default: lambda x: op.Mul(op.Tanh(x), op.CastLike(factor, x))}

    report = checked(graph, position % len(graph[0]), table)

    assert [(result.node, result.level) for result in fails(report)] == [("tanh", "error")]
