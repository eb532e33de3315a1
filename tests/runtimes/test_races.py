"""A runtime whose threads add to the same elements at once is wrong in some runs only."""

import numpy as np
import onnx.parser
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import opcheck
from opcheck.mend.runtime import forms
from opcheck.onnx_graph import rewriting, storage
from tests.support import randn

RUNTIME = """
import itertools

import onnx.reference
from opcheck.runtimes.protocol import Description


class Racing:
    '''In every other run of a whole model, each ScatterND loses its first update.'''

    def __init__(self, options): ...

    def describe(self):
        return Description(versions={})

    def load(self, model, optimization):
        evaluator, runs = onnx.reference.ReferenceEvaluator(model), itertools.count()
        scatters = [node for node in evaluator.rt_nodes_ if node.op_type == "ScatterND"]
        losing = []
        for node in scatters if optimization == "default" else ():
            def run(data, at, updates, plain=node._run, **how):
                return plain(data, at[len(losing):], updates[len(losing):], **how)
            node._run = run

        def session(feeds):
            losing[:] = [1] * (next(runs) % 2)
            return evaluator.run(None, feeds)

        return session
"""


class Messages(torch.nn.Module):
    def forward(self, x, targets):
        return torch.zeros(4, 8).index_add(0, targets, x.tanh())


@pytest.fixture
def racing(tmp_path, monkeypatch):
    (tmp_path / "racing.py").write_text(RUNTIME)
    (about := tmp_path / "racing-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: racing\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[opcheck.runtimes]\nracing = racing:Racing\n")
    monkeypatch.syspath_prepend(tmp_path)
    return opcheck.Options(runtime="racing")


@pytest.mark.slow
def test_a_race_is_named_at_its_line_and_no_cure_is_kept_by_luck(racing):
    model, args = Messages().eval(), (randn(12, 8), torch.arange(12) % 4)

    checked = opcheck.check(model, args, options=racing, f="plain.onnx")
    compared = opcheck.compare(model, args, "plain.onnx", options=racing)
    fixed = opcheck.fix(model, args, "fixed.onnx", options=racing)

    for report in (checked, compared):
        result = report.runs[0].whole_model
        assert (report.status, result.rule_id, result.stage) == (1, "OPC2015", "runtime")
    assert "index_add" in checked.runs[0].whole_model.location.code
    [change] = fixed.runs[0].mending.changes
    assert fixed.ok and "ScatterElements" in change.done


@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize(
    ("shape", "at"),
    [((5,), [[1], [-1], [1]]), ((3, 2, 4), [[[0, 1], [2, -1]]] * 2), ((3, 4), np.zeros((0, 1)))],
)
def test_the_other_scatter_gives_the_same(shape, at, reduction):
    at = np.array(at, np.int64)
    feeds = {"x": randn(*shape).numpy(), "at": at}
    feeds["new"] = randn(*at.shape[:-1], *shape[at.shape[-1] :]).numpy()
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[] x, int64[] at, float[] new)'
        f' => (float[] y) {{ y = ScatterND<reduction="{reduction}">(x, at, new) }}'
    )
    [expected] = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    model = ir.from_proto(proto)

    rewriting.expand(model, {model.graph[0]: forms.element_by_element(model.graph[0])})

    [actual] = onnxruntime.InferenceSession(storage.serialized(model)).run(None, feeds)
    assert "ScatterND" not in [node.op_type for node in model.graph]
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)
