"""A real edge program. ExecuTorch pins its torch, so this runs in ``nox -s executorch``."""

from pathlib import Path

import pytest
import torch

from opcheck import compile_openvino
from tests.runtimes.test_runtimes import run_blob_in_a_fresh_process
from tests.support import randn

pytestmark = pytest.mark.slow


class Reorders(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 4, 3)

    def forward(self, x):
        y = self.conv(x.to(memory_format=torch.channels_last))
        return y.relu().clone(memory_format=torch.contiguous_format) + (y > 0).to(torch.float32)


def test_an_edge_program_with_dim_order_ops_compiles():
    from executorch.exir import to_edge
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    model, x = Reorders().eval(), randn(1, 2, 5, 5)
    edge = to_edge(torch.export.export(model, (x,))).exported_program()
    graph_before = str(edge.graph)

    Path("edge.blob").write_bytes(compile_openvino(edge, [CompileSpec("device", b"CPU")]))

    assert "dim_order_ops" in graph_before
    assert str(edge.graph) == graph_before
    torch.testing.assert_close(run_blob_in_a_fresh_process("edge.blob", x), model(x))
