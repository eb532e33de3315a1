"""Files as ONNX allows them: reading, running in pieces, and writing back."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, parser
from torch import nn

import opcheck
from opcheck.api import targets
from opcheck.onnx_graph.editing import Edit, with_opset
from opcheck.onnx_graph.file import OnnxFile
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.worker.client import Worker
from tests.files import compare, edited, is_clean, nodes, traced
from tests.support import Function, fails, randn

slow = pytest.mark.slow
X = (randn(3, 32),)
HEAD = '<ir_version: 10, opset_import: ["": 18, "local": 1]> g (float[3, 32] x) => (float[3, 32] y)'


def written(text, name="model.onnx"):
    onnx.save(parser.parse_model(text), name)
    return Path(name)


def run(path, x=X[0]):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x.numpy()})


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)).eval()


def swap(model):
    nodes(model, "Tanh")[0].op_type = "Sigmoid"


def external(path, name="model.onnx"):
    onnx.save(onnx.load(path), name, save_as_external_data=True, location=f"{name}.data")
    return Path(name)


def mend(reference, source, output="fixed.onnx", args=X):
    report = opcheck.fix(reference, args, output, source=source)
    assert report.ok and report.runs[0].mending.changes, report
    onnx.checker.check_model(output, full_check=True)
    return report


@slow
@pytest.mark.parametrize("output", ["fixed.onnx", "out/model.onnx"])
def test_external_data_is_mended_twice_and_can_be_read_by_others(output):
    source = external(edited(traced(layers(), X, "right.onnx"), swap))
    for _ in range(2):
        mend(layers(), source, output)
    np.testing.assert_allclose(run(output)[0], run("right.onnx")[0], atol=1e-6)
    modes = {stat.S_IMODE(os.stat(each).st_mode) for each in (output, f"{output}.data")}
    assert modes == {stat.S_IMODE(os.stat("right.onnx").st_mode)}


def test_a_copy_without_large_weights_has_no_data_file():
    model = onnx.load(traced(nn.Linear(2, 2), (randn(1, 2),)))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="w", size_threshold=0)
    Edit(OnnxFile(Path("model.onnx"))).save(Path("copy.onnx"))
    assert sorted(os.listdir()) == ["copy.onnx", "model.onnx", "w"]
    assert run("copy.onnx", randn(1, 2))[0].shape == (1, 2)


@slow
def test_a_small_mended_export_has_no_empty_data_file():
    def wrong(self):
        from onnxscript import opset18 as op

        return op.Neg(self)

    table = {torch.ops.aten.abs.default: wrong}
    report = opcheck.fix(Function(torch.abs), X, "fixed.onnx", custom_translation_table=table)
    assert report.ok and report.runs[0].mending.changes
    assert not Path("fixed.onnx.data").exists()


@slow
def test_a_node_inside_a_local_function_is_named_and_mended():
    source = written(
        HEAD + "{ h = local.Block(x)  y = local.Block(h) }"
        '<domain: "local", opset_import: ["": 17]> Block (a) => (b) { s = Sin(a)  b = Abs(s) }'
    )
    model = Function(lambda x: x.sin().relu().sin().relu())
    assert {fail.op for fail in fails(compare(model, X, source))} == {"onnx.Abs"}
    mend(model, source)
    np.testing.assert_allclose(run("fixed.onnx")[0], model(*X), atol=1e-6)


@slow
def test_a_subgraph_of_unnamed_nodes_is_grafted():
    loop = (
        "{ n = Constant<value = int64 {2}>()  h = Abs(x)  y = Loop(n, , h) <body ="
        " b (int64 i, bool c, float[3, 32] a) => (bool d, float[3, 32] z)"
        " { d = Identity(c)  s = OP(a)  z = Add(s, x) }> }"
    )
    right = written(HEAD + loop.replace("OP", "Sin"), "right.onnx")
    mend(right, written(HEAD + loop.replace("OP", "Cos")))
    np.testing.assert_allclose(run("fixed.onnx")[0], run(right)[0], atol=1e-6)


def test_a_copy_keeps_all_that_describes_the_file():
    model = parser.parse_model(HEAD + "<float scale = {0.5}> { h = Sin(x)  y = Abs(h) }")
    model.producer_name, model.graph.doc_string = "maker", "text"
    for described in (model, model.graph, model.graph.node[0], model.graph.output[0]):
        described.metadata_props.add(key="key", value="value")
    annotation = model.graph.quantization_annotation.add(tensor_name="h")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    onnx.save(model, "model.onnx")

    Edit(OnnxFile(Path("model.onnx"))).save(Path("copy.onnx"))

    copy = onnx.load("copy.onnx")
    del copy.graph.value_info[:]
    assert copy.graph.quantization_annotation == model.graph.quantization_annotation
    assert [each.name for each in copy.graph.initializer] == ["scale"]
    assert (copy.producer_name, copy.graph.doc_string) == ("maker", "text")
    for described in (copy, copy.graph, copy.graph.node[0], copy.graph.output[0]):
        assert [(each.key, each.value) for each in described.metadata_props] == [("key", "value")]


@slow
def test_a_mended_file_of_ir_version_3_passes_the_checker():
    def spoil(model):
        model.ir_version = 3
        weight = model.graph.initializer[0]
        weight.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(weight), weight.name))

    right = traced(layers(), X, opset_version=8, keep_initializers_as_inputs=True)
    mend(right, edited(right, spoil))
    assert onnx.load("fixed.onnx").ir_version == 3
    np.testing.assert_allclose(run("fixed.onnx")[0], run(right)[0], atol=1e-6)


def test_a_sparse_initializer_hides_no_node():
    def thin_out(model):
        [weight] = [each for each in model.graph.initializer if each.name == "0.weight"]
        dense = numpy_helper.to_array(weight)
        values = numpy_helper.from_array(dense[dense != 0], weight.name)
        places = numpy_helper.from_array(np.argwhere(dense))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, (32, 32)))
        model.graph.initializer.remove(weight)

    model = layers()
    model[0].weight.data.relu_()
    assert is_clean(compare(model, X, edited(traced(model, X), thin_out)))


def test_hard_linked_data_is_read_and_data_outside_the_folder_is_not():
    path = external(traced(layers(), X, "right.onnx"))
    os.link("model.onnx.data", "twin")
    weight = OnnxFile(path).stored["0.weight"].numpy()
    np.testing.assert_array_equal(weight, layers()[0].weight.detach())

    Path("inner").mkdir()
    model = onnx.load(path, load_external_data=False)
    for entry in (e for t in model.graph.initializer for e in t.external_data):
        entry.value = "../twin" if entry.key == "location" else entry.value
    Path("inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(opcheck.InputError, match="outside its own folder"):
        _ = OnnxFile(Path("inner/model.onnx")).model


@slow
def test_a_file_with_hard_linked_data_is_compared():
    path = external(edited(traced(layers(), X, "right.onnx"), swap))
    os.link("model.onnx.data", "twin")
    assert [fail.op for fail in fails(compare(layers(), X, path))] == ["onnx.Sigmoid"]


def test_another_opset_keeps_the_weights():
    path = external(traced(layers(), X, "right.onnx", opset_version=14))
    Path("other").mkdir()
    converted = with_opset(OnnxFile(path), 17, Path("other/new.onnx"))
    assert converted.opset == 17
    np.testing.assert_array_equal(run(converted.path)[0], run(path)[0])


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_git_lfs_pointer_is_called_one(name):
    path = external(traced(layers(), X, "right.onnx"))
    Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(opcheck.InputError, match=f"{name} is a Git LFS pointer"):
        _ = OnnxFile(path).model


def test_a_value_that_is_made_twice_is_named():
    with pytest.raises(opcheck.InputError, match=r"not a valid ONNX model.*'y' is redeclared"):
        _ = OnnxFile(written(HEAD + "{ y = Sin(x)  y = Abs(x) }")).model


def test_the_suffix_may_be_in_capitals():
    written(HEAD + "{ y = Sin(x) }", "R.ONNX")
    assert targets.load("R.ONNX").model == Path("R.ONNX")


def test_a_programs_keywords_may_come_in_any_order():
    class Difference(nn.Module):
        def forward(self, first, second):
            return first - second

    named = {"first": X[0], "second": X[0].sin()}
    program = torch.export.export(Difference(), (), named)
    path = traced(Difference(), tuple(named.values()), input_names=list(named))
    assert is_clean(compare(program, (), path, dict(reversed(named.items()))))


def test_a_piece_runs_where_a_mapped_file_cannot_be_removed(monkeypatch):
    def refuse(path, missing_ok=False):
        raise PermissionError(path)

    model, x = nn.Linear(1024, 1024), randn(1, 1024)
    file = OnnxFile(traced(model, (x,), input_names=["x"]))
    with Worker("onnxruntime", {}) as worker, monkeypatch.context() as windows:
        windows.setattr(Path, "unlink", refuse)
        [y] = PieceRunner(file, worker, 60).run(
            file.nodes, {"x": x.numpy()}, file.output_names, optimization="default"
        )
    np.testing.assert_allclose(y, model(x).detach(), atol=1e-5)


@slow
def test_one_tensor_of_over_two_gigabytes_is_run_and_copied():
    rows = 2**29 // 512 + 8
    with open("table", "wb") as stream:  # A sparse file: all rows but the last are zero.
        stream.seek((rows - 1) * 512 * 4)
        stream.write(np.ones(512, np.float32).tobytes())
    model = parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (int64[1] i) => (float[1, 512] y)'
        "{ y = Gather(table, i) }"
    )
    table = model.graph.initializer.add(name="table", dims=[rows, 512], data_location=1)
    table.data_type = TensorProto.FLOAT
    table.external_data.add(key="location", value="table")
    Path("model.onnx").write_bytes(model.SerializeToString())
    file, last = OnnxFile(Path("model.onnx")), torch.tensor([rows - 1])

    with Worker("onnxruntime", {}) as worker:
        runner = PieceRunner(file, worker, 200)
        [y] = runner.run(file.nodes, {"i": last.numpy()}, ["y"], optimization="default")
    Edit(file).save(Path("copy.onnx"))

    assert y.all() and run("copy.onnx", last)[0].all()
    Path("copy.onnx.data").unlink()
