"""Any ONNX file against its reference."""

import random
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import opcheck
from benchmarks.file_faults import anonymised, plant
from opcheck.results import rules
from tests.files import IMAGE, Net, compare, edited, is_clean, lose_a_slope, nodes, traced
from tests.support import WRONG_GELU, Function, command, fails, randn

slow = pytest.mark.slow


class Two(nn.Module):
    def forward(self, first, second, unused, ids):
        return {"sum": first + 2 * second + ids[:, None], "product": first * second.exp()}


TWO = (randn(3, 4), randn(4, 3).T, randn(3, 4) + 1, torch.tensor([1, 5, 2]))


def test_a_fault_in_a_nameless_unsorted_file_is_placed_at_its_module_and_line():
    def spoil(model):
        lose_a_slope(model)
        backwards = list(anonymised(model).graph.node)[::-1]
        model.graph.ClearField("node")
        model.graph.node.extend(backwards)

    report = compare(Net(), IMAGE, edited(traced(Net(), IMAGE), spoil))
    [fail] = fails(report)
    assert (fail.op, fail.module, fail.stage) == ("onnx.LeakyRelu", "stages.1.2", "file")
    assert fail.location.code == "x = x + stage(x)"
    assert report.status == 1 and report.runs[0].coverage == 1
    assert report.runs[0].whole_model.findings[0].suspects == (fail.node,)
    report.save("log.sarif")
    assert opcheck.Report.load("log.sarif") == report


def test_each_layer_from_another_checkpoint_is_named_with_its_weight():
    older = Net()
    older.stages[0][0].weight.data *= 1 + 0.1 * randn(4, 4, 3, 3)
    older.head.bias.data += 0.1
    found = fails(compare(Net(), IMAGE, traced(older, IMAGE)))
    assert [(fail.module, fail.rule_id) for fail in found] == [
        ("stages.0.0", rules.WRONG_WEIGHTS.id),
        ("head", rules.WRONG_WEIGHTS.id),
    ]
    assert "head.bias" in found[1].message


def test_inputs_and_outputs_may_be_narrowed_or_dropped_and_reordered_only_if_that_is_meant():
    def shuffle(model):
        graph = anonymised(model).graph
        for values in (graph.input, graph.output):
            backwards = list(values)[::-1]
            del values[:]
            values.extend(backwards)
        ids = graph.input[0]
        graph.node.insert(0, helper.make_node("Cast", ["narrow"], [ids.name], to=7))
        ids.name, ids.type.tensor_type.elem_type = "narrow", onnx.TensorProto.INT32

    path = edited(traced(Two(), TWO), shuffle)
    report = compare(Two(), TWO, path)
    assert report.status == 1 and not fails(report)
    assert "inputs in another order" in str(report) and "outputs in another order" in str(report)

    graph = onnx.load(path).graph
    input_map = {value.name: at for value, at in zip(graph.input, ("ids", 1, 0), strict=True)}
    output_map = {value.name: at for value, at in zip(graph.output, (1, 0), strict=True)}
    assert is_clean(compare(Two(), TWO, path, input_map=input_map, output_map=output_map))


@slow
def test_names_decide_where_there_are_any_and_the_user_can_overrule_them():
    path = traced(Two(), TWO, input_names=["second", "first", "unused", "ids"])
    assert compare(Two(), TWO, path).status == 1
    assert is_clean(compare(Two(), TWO, path, input_map={"second": "first", "first": 1}))
    with pytest.raises(opcheck.InputError, match="Did you mean 'second'"):
        compare(Two(), TWO, path, input_map={"secnd": "first"})


@slow
def test_inputs_that_cannot_be_paired_are_listed():
    path = traced(Net(), (randn(1, 4, 9, 9),), input_names=["image"])
    with pytest.raises(opcheck.InputError) as raised:
        compare(Net(), IMAGE, path)
    assert "x (float32[2, 4, 8, 8])" in str(raised.value)
    assert "image (float32[1, 4, 9, 9])" in str(raised.value)


def test_a_torn_file_and_missing_weights_are_bad_input():
    path = traced(Net(), IMAGE)
    Path("torn.onnx").write_bytes(path.read_bytes()[:1500])
    with pytest.raises(opcheck.InputError, match="cut short"):
        compare(Net(), IMAGE, "torn.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    Path("w").unlink()
    with pytest.raises(opcheck.InputError, match="w, which is missing"):
        compare(Net(), IMAGE, path)


@slow
def test_external_data_is_read_where_a_hub_cache_links_it():
    model = onnx.load(edited(traced(Net(), IMAGE), lose_a_slope))
    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    onnx.save(
        model, "blobs/a", "protobuf", save_as_external_data=True, location="w", size_threshold=64
    )
    Path("blobs/w").rename("blobs/b")
    Path("snapshot/m.onnx").symlink_to("../blobs/a")
    Path("snapshot/w").symlink_to("../blobs/b")
    assert [fail.module for fail in fails(compare(Net(), IMAGE, "snapshot/m.onnx"))] == [
        "stages.1.2"
    ]


@slow
@pytest.mark.parametrize("kind", ["program", "script", "file"])
def test_other_kinds_of_reference(kind):
    right = traced(Net(), IMAGE)
    reference, args, module = {
        "program": lambda: (torch.export.export(Net(), IMAGE), (), "stages.1.2"),
        "script": lambda: (torch.jit.trace(Net(), IMAGE), IMAGE, ""),
        "file": lambda: (right, (), "stages.1.2"),
    }[kind]()
    assert is_clean(compare(reference, args, right))
    [fail] = fails(compare(reference, args, edited(right, lose_a_slope)))
    assert (fail.op, fail.module) == ("onnx.LeakyRelu", module)


@slow
def test_an_op_that_the_file_lacks_is_named():
    def drop(model):
        gone = nodes(model, "Relu")[0]
        nodes(model, "Gemm")[1].input[0] = gone.input[0]
        model.graph.node.remove(gone)

    torch.manual_seed(0)
    model, args = (
        nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh()),
        (randn(4, 8),),
    )
    [fail] = fails(compare(model, args, edited(traced(model, args), drop)))
    assert fail.module == "1" and "lacks the reference's aten.relu" in fail.message


@slow
def test_a_file_that_does_not_load_fails_at_the_rejected_node():
    def spoil(model):
        nodes(model, "LeakyRelu")[2].op_type = "NoSuchOp"

    path = edited(traced(Net(), IMAGE), spoil)
    for report in (compare(Net(), IMAGE, path), opcheck.check(path)):
        assert [fail.op for fail in fails(report)] == ["onnx.NoSuchOp"]
        assert report.runs[0].whole_model.rule_id == rules.MODEL_ERROR.id


@slow
def test_subgraphs_sequences_and_functions():
    @torch.jit.script
    def loop(x: torch.Tensor, count: torch.Tensor):
        pieces = []
        for _ in range(int(count)):
            x = x.sin() + 1
            pieces.append(x)
        return torch.stack(pieces)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(4, 4)

        def forward(self, x, count):
            return loop(self.inner(x), count).tanh() * 2

    def as_function(model):
        [gemm], imports = nodes(model, "Gemm"), list(model.opset_import)
        model.functions.append(
            helper.make_function("local", "Inner", gemm.input, gemm.output, [gemm], imports)
        )
        gemm.CopyFrom(helper.make_node("Inner", gemm.input, gemm.output, domain="local"))
        model.opset_import.append(helper.make_opsetid("local", 1))

    def spoil(model):
        nodes(model, "Tanh")[0].op_type = "Sigmoid"

    model, args = Model(), (randn(3, 4), torch.tensor(3))
    path = edited(traced(model, args), as_function, "right.onnx")
    assert is_clean(compare(model, args, path))
    assert [fail.op for fail in fails(compare(model, args, edited(path, spoil)))] == [
        "onnx.Sigmoid"
    ]


@slow
def test_a_mask_padded_on_the_left_is_an_ordinary_input():
    def pool(x, mask):
        return (x * mask).sum(1)

    def assumes_right_padding(x, mask):
        return (x * (torch.arange(6) < mask.sum(1, keepdim=True))).sum(1)

    args = (randn(2, 6), torch.tensor([[1] * 6, [1] * 4 + [0] * 2]))
    path = traced(Function(assumes_right_padding), args)
    whole = compare(Function(pool), args, path).runs[0].whole_model
    assert (whole.level, whole.findings[0].trigger) == ("error", "masks padded on the left")


@slow
def test_a_choice_that_rounding_flips_is_no_fault_but_another_choice_is():
    class Labels(nn.Module):
        def forward(self, x, y):
            return (x + y).argmax(1)

    def nudge(model):
        add = nodes(model, "Add")[0]
        factors = np.float32([1, 1 + 1e-5, 1])
        model.graph.initializer.append(onnx.numpy_helper.from_array(factors, "factors"))
        model.graph.node.append(helper.make_node("Mul", ["sum", "factors"], [add.output[0]]))
        add.output[0] = "sum"

    def least(model):
        nodes(model, "ArgMax")[0].op_type = "ArgMin"

    x = randn(50, 3)
    x[0] = torch.tensor([1.000004, 1, 0])
    args = (x, torch.zeros(50, 3))
    path = traced(Labels(), args)
    report = compare(Labels(), args, edited(path, nudge))
    assert report.ok and "flips a choice" in report.runs[0].whole_model.message
    assert [f.op for f in fails(compare(Labels(), args, edited(path, least)))] == ["onnx.ArgMin"]


@slow
def test_a_wrong_fusion_of_the_runtime_is_narrowed_to_its_nodes():
    def fourth_power_norm(x):
        centred = (x := x.sin()) - x.mean(-1, keepdim=True)
        return (
            centred / (centred.pow(4).mean(-1, keepdim=True) + 1e-5).sqrt() * scale + scale
        ).cos()

    scale, args = randn(8) + 3, (randn(3, 8),)
    path = traced(Function(fourth_power_norm), args)
    report = opcheck.check(path)
    if report.ok:
        pytest.skip("ONNX Runtime no longer takes this for a layer norm")
    [fail] = fails(report)
    assert fail.stage == "runtime-optimizer"
    assert "Pow" in fail.onnx_ops and not {"Sin", "Cos"} & set(fail.onnx_ops)


@slow
def test_another_runtime_is_held_against_plain_onnx_runtime():
    pytest.importorskip("openvino")
    options = opcheck.Options(runtime="openvino")
    assert is_clean(opcheck.check(traced(Net(), IMAGE), options=options))
    # OpenVINO has no conversion for this op.
    path = traced(Function(lambda x: torch.linalg.det(x.sin()).cos()), (randn(2, 3, 3),))
    report = opcheck.check(path, options=options)
    assert [(fail.op, fail.stage) for fail in fails(report)] == [("onnx.Det", "runtime")]


@slow
def test_the_command_takes_two_files_and_arrays_by_name():
    right = traced(Net(), IMAGE, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    np.savez("inputs.npz", x=IMAGE[0].numpy())
    wrong = edited(right, lose_a_slope)
    done = command(
        "compare", right, wrong, "--inputs", "inputs.npz", "--graph", "g.svg", "--html", "p.html"
    )
    assert done.returncode == 1 and "onnx.LeakyRelu" in done.stdout
    assert "LeakyRelu" in Path("g.svg").read_text()
    assert opcheck.Report.load("reports/shipped.sarif").runs[0].file == "shipped.onnx"
    np.savez("inputs.npz", y=IMAGE[0].numpy())
    done = command("compare", right, wrong, "--inputs", "inputs.npz")
    assert done.returncode == 2 and "lacks ['x']" in done.stderr
    assert command("compare", right, wrong, "-o", wrong).returncode == 2


@slow
def test_random_faults_in_an_encoder_are_placed():
    import onnxruntime

    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(16, 2, 32, activation="gelu") for _ in range(2)]
    model, args, rng = nn.Sequential(*layers).eval(), (randn(5, 2, 16),), random.Random(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    path, placed = traced(model, args, opset_version=14), []
    while len(placed) < 8:
        spoiled = anonymised(onnx.load(path))
        if not (planted := plant(spoiled, rng)):
            continue
        onnx.save(spoiled, "spoiled.onnx")
        try:
            onnxruntime.InferenceSession("spoiled.onnx")
        except Exception:
            continue
        if not (report := compare(model, args, "spoiled.onnx")).ok:
            placed.append([planted[0] in fail.onnx_nodes for fail in fails(report)] == [True])
    assert sum(placed) >= 7


class Noisy(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.spread = spread

    def forward(self, x):
        return x.relu(), x + self.spread * torch.randn_like(x)


@slow
def test_a_random_output_is_compared_on_the_same_noise():
    args = (randn(8, 32) + 5,)
    right = compare(Noisy(0.1), args, traced(Noisy(0.1), args))
    assert right.ok and right.runs[0].coverage == 1
    assert compare(Noisy(0.1), args, traced(Noisy(0.3), args)).status == 1


@slow
def test_axes_of_one_size_and_two_names_get_sizes_of_their_own():
    def scaled(source, target):
        return target * (torch.ones_like(source).sum() + 0 * source.sum())

    def mistaken(source, target):
        return target * (torch.ones_like(target).sum() + 0 * source.sum())

    args, axes = (randn(4), randn(4) + 1), {"s": {0: "source"}, "t": {0: "target"}}
    path = traced(Function(mistaken), args, input_names=["s", "t"], dynamic_axes=axes)
    finding = compare(Function(scaled), args, path).runs[0].whole_model.findings[0]
    assert finding.trigger == "source=5, target=7"


def test_a_file_that_is_right_only_near_the_examples_length_fails():
    def positions(x):
        return x + torch.arange(x.shape[1])

    def capped(x):
        return x + torch.arange(x.shape[1]).clamp(max=20)

    args, axes = (randn(2, 8),), {"x": {0: "batch", 1: "length"}}
    path = traced(Function(capped), args, input_names=["x"], dynamic_axes=axes)
    [finding] = compare(Function(positions), args, path).runs[0].whole_model.findings
    assert finding.trigger == "batch=2, length=67"


def test_a_module_that_reads_its_own_training_flag_is_compared_in_eval_mode():
    class Shifted(nn.Module):
        def forward(self, x):
            return x + 1 if self.training else x.relu()

    model = Shifted()
    report = compare(model, IMAGE, traced(Shifted(), IMAGE))
    assert is_clean(report) and "eval mode" in report.runs[0].caveats[0] and model.training


@pytest.mark.slow
def test_a_file_of_over_two_gigabytes_is_compared_and_its_fault_placed():
    tables = (torch.nn.Embedding(550_000, 512) for _ in range(2))

    class Large(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = tables

        def forward(self, ids):
            return torch.nn.functional.gelu(self.first(ids) - 3) * self.second(ids)

    model, args = Large().eval(), (torch.tensor([[3, 549_999, 17]]),)
    torch.onnx.export(model, args, "large.onnx", custom_translation_table=WRONG_GELU, verbose=False)
    assert Path("large.onnx.data").stat().st_size > 2**31

    report = opcheck.compare(model, args, "large.onnx")

    assert [result.op for result in fails(report)] == ["onnx.Gelu"]


def with_weight(path, name, change):
    def edit(model):
        [stored] = [each for each in model.graph.initializer if each.name == name]
        values = onnx.numpy_helper.to_array(stored).copy()
        change(values)
        stored.CopyFrom(onnx.numpy_helper.from_array(values, name))

    return edited(path, edit)


@pytest.mark.parametrize("against_a_file", [False, pytest.param(True, marks=slow)])
def test_one_stale_row_of_an_embedding_is_found_though_the_example_does_not_read_it(against_a_file):
    model, ids = nn.Sequential(nn.Embedding(5000, 8), nn.Linear(8, 4)), (torch.tensor([[1, 7, 3]]),)
    right = traced(model, ids)
    stale = with_weight(right, "0.weight", lambda table: table[4321].fill(0))

    [fail] = fails(compare(right if against_a_file else model, ids, stale))
    assert (fail.op, fail.rule_id) == ("onnx.Gather", rules.WRONG_WEIGHTS.id)
    assert "4321" in fail.findings[0].trigger


@slow
def test_a_clip_that_the_example_never_reaches_is_tried():
    def lose_the_top(model):
        del nodes(model, "Clip")[0].input[2:]

    args = (randn(8, 8).clamp(-2, 2),)
    [fail] = fails(compare(nn.ReLU6(), args, edited(traced(nn.ReLU6(), args), lose_the_top)))
    assert (fail.op, fail.level) == ("onnx.Clip", "error")


@slow
def test_outputs_under_each_others_names_are_called_that():
    model, args = Function(lambda x: {"sine": x.sin(), "cosine": x.cos()}), (randn(3, 4),)
    report = compare(model, args, traced(model, args, output_names=["cosine", "sine"]))

    assert report.status == 1 and "cosine holds sine" in str(report)


class Positions(nn.Module):
    def __init__(self, words=300):
        super().__init__()
        torch.manual_seed(0)
        self.places, self.words = nn.Embedding(128, 8), nn.Embedding(words, 8)

    def forward(self, ids):
        return self.words(ids) + self.places(torch.arange(ids.shape[1]))


IDS = (torch.tensor([[5, 1, 7, 3]]),)
ANY_LENGTH = {"input_names": ["ids"], "dynamic_axes": {"ids": {1: "length"}}}


@slow
def test_stale_positions_are_found_at_the_length_that_reads_them():
    right = traced(Positions(), IDS, **ANY_LENGTH)
    stale = with_weight(right, "places.weight", lambda table: table[64:].fill(0))

    assert is_clean(compare(Positions(), IDS, right))
    assert compare(Positions(), IDS, stale).runs[0].whole_model.findings[0].trigger == "length=65"


@slow
def test_a_file_from_before_the_vocabulary_grew_fails_on_the_new_tokens():
    model, old = Positions(), Positions(297)
    old.words.weight.data = model.words.weight.data[:297]

    [fail] = fails(compare(model, IDS, traced(old, IDS)))
    assert fail.module == "words" and "297" in fail.findings[0].trigger


@slow
def test_the_order_of_a_recurrent_layers_gates_is_not_taken_for_other_weights():
    def reset_first(model):
        [flag] = [a for a in nodes(model, "GRU")[0].attribute if a.name == "linear_before_reset"]
        flag.i = 0

    model, args = nn.GRU(4, 6), (randn(5, 2, 4),)
    found = fails(compare(model, args, edited(traced(model, args), reset_first)))

    assert {(fail.op, fail.rule_id) for fail in found} == {("onnx.GRU", rules.WRONG_VALUES.id)}
