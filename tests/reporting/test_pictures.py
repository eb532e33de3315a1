import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from msgspec.structs import replace
from torch.fx.passes.shape_prop import ShapeProp

import opcheck
from opcheck import InputError, Report
from opcheck.api.drawing import draw
from opcheck.reporting.picture import engine
from tests import logs
from tests.drawn import MARKUP, decoder, full_of_markup, svg_texts
from tests.support import WRONG_GELU, Function, Mlp, randn


def texts(subject, **selection):
    draw(subject, "graph.svg", **selection)
    return svg_texts("graph.svg")


def boxes(subject, **selection):
    draw(subject, "graph.dot", **selection)
    return re.findall(r'^ *"([^"]+)" \[', Path("graph.dot").read_text("utf-8"), re.MULTILINE)


@pytest.mark.parametrize(
    ("suffix", "start"),
    [("svg", b"<?xml"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")],
)
def test_each_format_needs_no_graphviz_on_the_path(suffix, start, monkeypatch):
    monkeypatch.setenv("PATH", "")
    draw(decoder(1, 2), f"new/graph.{suffix}")
    assert Path(f"new/graph.{suffix}").read_bytes().startswith(start)


def test_a_box_has_the_verdict_in_words_and_the_facts_of_its_node():
    shown = texts(decoder(1, 1, failing=["mlp_0_0"]))
    start = shown.index("FAIL mlp_0_0")
    assert shown[start + 1 : start + 6] == [
        "call_function aten.gelu.default",
        "args: attention_0_0, 0.125",
        "float32[2, 8] stride (8, 1)",
        "1 user, in layers.0.mlp",
        "model.py:3 y = gelu(x)",
    ]
    assert "PASS attention_0_0" in shown


def test_only_the_way_to_a_failure_is_open():
    assert boxes(decoder(failing=["mlp_2_3"])) == [
        *("x", "mask", "output", "layers.0", "layers.1", "layers.3", "layers.2.attention"),
        *(f"mlp_2_{step}" for step in range(15)),
    ]


def test_a_folded_box_has_its_worst_verdict_and_counts():
    shown = texts(decoder(failing=["mlp_2_3"]), depth=2)
    start = shown.index("FAIL layers.2")
    assert shown[start + 1 : start + 3] == ["module of 30 nodes", "1 fail, 29 pass"]


def test_a_module_or_a_neighbourhood_can_be_chosen():
    run = decoder()
    folded = [name for name in boxes(run, module="layers.1", depth=1) if name.startswith("layers")]
    assert folded == ["layers.1.attention", "layers.1.mlp"]
    near = [name for name in boxes(run, around="mlp_1_5", radius=1) if name.startswith("mlp")]
    assert near == ["mlp_1_4", "mlp_1_5", "mlp_1_6"]
    assert {"from mlp_1_2", "to mlp_1_8"} <= set(texts(run, around="mlp_1_5"))


def test_the_suspects_of_the_whole_model_are_marked():
    run = decoder()
    run = replace(run, results=(*run.nodes, logs.model_fail("mlp_1_2", stage="optimizer")))
    assert "SUSPECT mlp_1_2" in texts(run)


@pytest.mark.parametrize("in_modules", [True, False])
def test_two_thousand_failing_nodes_make_a_small_picture(in_modules):
    every_mlp = {f"mlp_{layer}_{step}" for layer in range(34) for step in range(30)}
    shown = boxes(decoder(34, 30, every_mlp, in_modules=in_modules))
    assert "mlp_0_0" in shown
    assert len(shown) < 300


def test_a_layout_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr(engine, "SECONDS", 0.3)
    with pytest.raises(InputError, match=r"did not finish .* choose a smaller depth"):
        draw(decoder(100, 30), "graph.svg", depth=9)
    assert not Path("graph.svg").exists()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"module": "mlp"}, "Did you mean 'layers.0.mlp'"),
        ({"around": "mlp_0_77"}, "has no node 'mlp_0_77'"),
        ({"depth": 0}, "whole number from 1"),
        ({"radius": 3}, "needs a node"),
        ({"around": "x", "depth": 1}, "takes a radius"),
        ({"path": "graph.jpg"}, "ends in .svg, .png, .pdf, .dot"),
        ({"subject": torch.nn.ReLU()}, "torch.export.export"),
        ({"subject": Report((decoder(1), decoder(1, model="B")))}, "one of report.runs"),
    ],
)
def test_bad_choices_are_named(arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        draw(**{"subject": decoder(), **arguments})


def test_the_users_text_stays_text():
    assert f"args: {MARKUP}" in " ".join(texts(full_of_markup()))
    tags = {element.tag.partition("}")[2] for element in ElementTree.parse("graph.svg").iter()}
    assert tags <= {"svg", "g", "title", "polygon", "path", "text"}


def test_a_checked_export_is_drawn_with_its_verdicts_and_an_unchecked_program_without():
    program = opcheck.export(
        Mlp().eval(),
        (randn(4, 8),),
        op_level_debug=opcheck.Options(reproductions=False),
        custom_translation_table=WRONG_GELU,
    )
    assert {"FAIL gelu", "PASS linear"} <= set(texts(program))
    weight = "parameter (placeholder) layers.0.weight"
    assert weight not in texts(program.exported_program)
    assert {"gelu", weight} <= set(texts(program.exported_program, parameters=True))


@pytest.mark.slow
def test_each_subgraph_has_a_frame_and_a_picture_of_its_own():
    model = Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    program = torch.export.export(model, (randn(3),))
    assert {"subgraph true_graph_0", "false_graph_0/cos"} <= set(texts(program))
    pictures = draw(program).subgraphs
    assert set(pictures) == {"true_graph_0", "false_graph_0"}
    assert "aten.sin" in (svg := pictures["true_graph_0"]._repr_svg_())
    assert "aten.cos" not in svg


class Traced(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4).eval()
        self.register_buffer("steps", torch.quantize_per_tensor(randn(4), 0.5, 3, torch.qint8))

    def forward(self, x):
        return torch.quantize_per_tensor(self.norm(x).relu(), 0.25, 7, torch.quint8), self.steps


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_traced_module_shows_leaves_methods_and_quantization():
    traced = torch.fx.symbolic_trace(Traced())
    assert "call_method relu" in texts(traced)
    ShapeProp(traced).propagate(randn(2, 4))
    assert {
        *("call_module norm", "torch.nn.modules.batchnorm.BatchNorm1d"),
        *("norm.weight", "norm.running_mean", "buffer (get_attr)", "requires_grad"),
        *("quint8[2, 4] stride (4, 1)", "scale=0.25", "zero_point=7", "scale=0.5", "zero_point=3"),
    } <= set(texts(traced, parameters=True))
