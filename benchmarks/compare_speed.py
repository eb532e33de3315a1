"""What comparing and mending a file cost, and how well faults are placed, beside other tools.

Arguments choose parts: bert, scaling, planted, right, peers, mend, overflow. By default all run.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import psutil
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug

import opcheck
from benchmarks import pretrained
from benchmarks.file_faults import anonymised, plant
from benchmarks.speed import build, medians, seconds, stack
from opcheck.checks.file.pipeline import Examination
from opcheck.checks.file.request import FileCheck
from opcheck.checks.file.sides import Sides
from opcheck.checks.record import RunRecord
from opcheck.isolation.quiet import quiet
from opcheck.support.progress import no_progress

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The quick brown fox jumps over the lazy dog by the river.", "Files are checked here."]
PLANTED = int(os.environ.get("PLANTED", "30"))
VISIBLE_ERROR = 1e-2


def timed(action):
    start = time.perf_counter()
    with quiet():
        result = action()
    return result, time.perf_counter() - start


def export(model, args, path="model.onnx", **settings):
    with quiet():
        torch.onnx.export(model, args, path, external_data=False, **settings)
    return path


def int8(path):
    model = onnx.load(path)
    del model.graph.value_info[:]
    with quiet():
        quantization.quantize_dynamic(model, "int8.onnx")
    return "int8.onnx"


def ranked(model, args, path):
    [run] = opcheck.compare(model, args, path).runs
    if run.errors or not run.precision.layers:
        raise SystemExit(f"No ranking: {run.errors}")


def feeds_of(model, args):
    return {value.name: x.numpy() for value, x in zip(model.graph.input, args, strict=True)}


def bert():
    """The targets: 3 times a plain export, and the reference plus twice the file plus 1 GB."""
    model, args = build("bert")
    path = int8(export(model, args))
    plain, compared = medians(lambda: export(model, args), lambda: ranked(model, args, path))
    print(f"bert: export {plain:.1f} s, compare {compared:.1f} s, ratio {compared / plain:.2f}")
    alone, peak = peak_gb(), peak_gb(os.path.abspath(path))
    allowed = alone + 2 * os.path.getsize(path) / 1e9 + 1
    print(f"bert: the reference alone {alone:.2f} GB, compare {peak:.2f}, allowed {allowed:.2f}")


def peak_gb(*path):
    return peak_of("-m", "benchmarks.compare_speed", "--once", *path)


def peak_of(*words):
    """The gigabytes of a Python process with its children."""
    arguments = [sys.executable, *words]
    child, peak = psutil.Popen(arguments, cwd=Path(__file__).parent.parent), 0
    while child.poll() is None:
        try:
            family = [child, *child.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in family))
        except psutil.Error:
            pass
        time.sleep(0.2)
    if child.returncode:
        raise SystemExit("The measured process failed")
    return peak / 1e9


def scaling():
    times = []
    for layers in (8, 32):
        model, args = stack(layers, 1)
        path = int8(export(model, args))
        times.append(seconds(lambda m=model, a=args, p=path: ranked(m, a, p)))
    print(f"scaling: 8 layers {times[0]:.1f} s; 4 times as many, {times[1] / times[0]:.1f} as long")


def minilm():
    tokens = transformers.AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    model = pretrained.FirstOutput(transformers.AutoModel.from_pretrained(MINILM), names).eval()
    return model, tuple(torch.tensor(tokens[name]) for name in names), names


def real_files():
    """A published file, a TorchScript export and a dynamo export."""
    model, args, _ = minilm()
    yield model, args, hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    image = (torch.randn(1, 3, 56, 56, generator=torch.Generator().manual_seed(0)),)
    for name, dynamo in (("microsoft/resnet-50", False), ("facebook/dinov2-small", True)):
        loaded = transformers.AutoModel.from_pretrained(name)
        model = pretrained.FirstOutput(loaded, ["pixel_values"]).eval()
        yield model, image, export(model, image, dynamo=dynamo)


def spoiled_files(source, args, count):
    """Each is at spoiled.onnx while it is current. A fault that changes nothing is none."""
    onnxruntime.set_default_logger_severity(4)
    feeds, rng = feeds_of(source, args), random.Random(0)
    right = onnxruntime.InferenceSession(source.SerializeToString()).run(None, feeds)[0]
    while count:
        model = onnx.ModelProto()
        model.CopyFrom(source)
        if not (planted := plant(model, rng)):
            continue
        onnx.save(model, "spoiled.onnx")
        try:
            wrong = onnxruntime.InferenceSession("spoiled.onnx").run(None, feeds)[0]
            if np.linalg.norm(wrong - right) < VISIBLE_ERROR * np.linalg.norm(right):
                continue
        except Exception:
            continue
        count -= 1
        yield planted


def blamed(report):
    return [result for result in report.runs[0].nodes if result.verdict == "fail"]


def planted():
    """Placed: exactly one result fails, and it has the node. The target is 28 of 30."""
    placed = total = 0
    for model, args, path in real_files():
        for node, fault in spoiled_files(anonymised(onnx.load(path)), args, PLANTED // 3):
            fails = blamed(opcheck.compare(model, args, "spoiled.onnx"))
            is_placed = [node in fail.onnx_nodes for fail in fails] == [True]
            placed, total = placed + is_placed, total + 1
            where = [f"{fail.module} ({len(fail.onnx_nodes)} nodes)" for fail in fails]
            print(f"planted: {'placed' if is_placed else 'MISSED'} {fault}, at {where}")
    print(f"planted: {placed} of {total} placed")


def right():
    """Two right files, beside loading both and running them on the inputs that compare tries."""
    _, args, path = next(real_files())
    copy = shutil.copy(path, "copy.onnx")
    tried = inputs_tried(path, args, copy)

    def plain(input_sets):
        for session in map(onnxruntime.InferenceSession, (path, copy)):
            for feeds in input_sets:
                session.run(None, feeds)

    once, theirs, ours = medians(
        lambda: plain(tried[:1]), lambda: plain(tried), lambda: opcheck.compare(path, args, copy)
    )
    print(
        f"right: compare {ours:.1f} s; plain on its {len(tried)} inputs {theirs:.1f} s, ratio"
        f" {ours / theirs:.1f}; on the example alone {once:.2f} s, ratio {ours / once:.1f}"
    )


def inputs_tried(reference, args, path):
    request = FileCheck(Path(reference), args, None, Path(path), "file", None)
    with Sides(request, options := opcheck.Options()) as sides:
        examination = Examination(sides, sides.file, RunRecord("file", options), no_progress)
        examination.run()
        return [examination.comparison.pairing.feeds(e.case.inputs) for e in examination.judged]


def polygraphy_blames(right, wrong, feeds):
    from polygraphy import constants
    from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator, CompareFunc

    models = [ModifyOutputs(OnnxFromPath(p), outputs=constants.MARK_ALL) for p in (right, wrong)]
    runners = [OnnxrtRunner(SessionFromOnnx(BytesFromOnnx(model))) for model in models]
    results = Comparator.run(runners, data_loader=[feeds])
    outputs = CompareFunc.simple(rtol=1e-3, atol=1e-3)(*(runs[0] for _, runs in results))
    return [name for name, matches in outputs.items() if not matches]


def peers():
    """Both tools need the names, so the files keep them here."""
    _, args, path = next(real_files())
    source = onnx.load(path)
    makers = {name: node.name for node in source.graph.node for name in node.output}
    rows = []
    for node, _ in spoiled_files(source, args, max(1, PLANTED // 6)):
        report, ours = timed(lambda: opcheck.compare(path, args, "spoiled.onnx"))
        names, theirs = timed(
            lambda: polygraphy_blames(path, "spoiled.onnx", feeds_of(source, args))
        )
        innocent = sum(name != node for fail in blamed(report) for name in fail.onnx_nodes)
        rows.append((ours, innocent, theirs, len({makers.get(name) for name in names} - {node})))
    text = "opcheck {:.1f} s and {:.0f} innocent nodes, Polygraphy {:.1f} s and {:.0f}"
    print(f"peers: medians for a planted fault: {text.format(*np.median(rows, axis=0))}")
    qdq_peer()


def qdq_peer():
    """One layer of twelve gets an outlier channel, which ruins the int8 scale of its output."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 256) for _ in range(12)]
    for layer in layers:
        torch.nn.init.kaiming_normal_(layer.weight)
    layers[4].bias.data[0], layers[5].weight.data[:, 0] = 2000, 0
    model = torch.nn.Sequential(*(m for layer in layers for m in (layer, torch.nn.ReLU()))).eval()
    args = (torch.randn(32, 256),)
    path = export(model, args, dynamo=False, input_names=["x"])

    class Batches(quantization.CalibrationDataReader):
        def __init__(self):
            self.left = iter([{"x": args[0].numpy()}])

        def get_next(self):
            return next(self.left, None)

    def debugged():
        collected = []
        for name in ("qdq.onnx", path):
            qdq_loss_debug.modify_model_output_intermediate_tensors(name, f"all_{name}")
            collected.append(qdq_loss_debug.collect_activations(f"all_{name}", Batches()))
        matching = qdq_loss_debug.create_activation_matching(*collected)
        return qdq_loss_debug.compute_activation_error(matching)

    with quiet():
        quantization.quantize_static(path, "qdq.onnx", Batches())
    report, ours = timed(lambda: opcheck.compare(path, args, "qdq.onnx"))
    errors, theirs = timed(debugged)
    named = [fail.module for fail in blamed(report)]
    under = {
        key: sum(e.get(key, 99) < 20 for e in errors.values()) for key in ("qdq_err", "xmodel_err")
    }
    print(f"peers: an outlier after module 8: opcheck {ours:.1f} s, blames {named};", end=" ")
    print(f"qdq_loss_debug {theirs:.1f} s, tensors under 20 dB: {under}")


def mend():
    """The target: 20 dB, at under 45% of the float file's size."""
    model, args, names = minilm()
    axes = {"dynamic_shapes": (({0: "batch", 1: "length"},) * 3,), "input_names": names}
    path = export(model, args, **axes)
    before = opcheck.compare(model, args, int8(path)).runs[0].precision.outputs[0].snr_db
    report, taken = timed(lambda: opcheck.fix(model, args, "fixed.onnx", source="int8.onnx"))
    [run] = report.runs
    shares = [os.path.getsize(each) / os.path.getsize(path) for each in ("int8.onnx", "fixed.onnx")]
    print(
        f"mend: MiniLM from {before} dB at {shares[0]:.0%} of the float size to"
        f" {run.precision.outputs[0].snr_db} dB at {shares[1]:.0%}, with"
        f" {len(run.mending.changes)} layers in float32; status {run.status}, {taken:.0f} s"
    )


def overflow():
    """The targets: 10 times faster, with no more nodes left in float32."""
    from onnxconverter_common import auto_mixed_precision, float16

    model, args = stack(12, 1)
    model[5].linear1.weight.data *= 300
    model[5].linear2.weight.data *= 3000
    source = onnx.load(export(model, args))
    with quiet():
        onnx.save(float16.convert_float_to_float16(source, keep_io_types=True), "half.onnx")
    report, ours = timed(lambda: opcheck.fix("model.onnx", args, "fixed.onnx", source="half.onnx"))
    wide = in_float32(onnx.load("fixed.onnx"))
    print(f"overflow: opcheck {ours:.1f} s, {wide} nodes in float32, status {report.status}")
    convert, feeds = auto_mixed_precision.auto_convert_mixed_precision, feeds_of(source, args)
    mixed, theirs = timed(lambda: convert(source, feeds, rtol=0.05, atol=0.05, keep_io_types=True))
    onnx.save(mixed, "mixed.onnx")
    left = [fail.op for fail in blamed(opcheck.compare("model.onnx", args, "mixed.onnx"))]
    print(
        f"overflow: auto_convert_mixed_precision {theirs:.1f} s, {theirs / ours:.1f} times that,"
        f" {in_float32(mixed)} nodes in float32; opcheck still blames {left}"
    )


def in_float32(model):
    del model.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    computing = (node for node in graph.node if node.op_type not in ("Cast", "Constant"))
    return sum(types.get(node.output[0]) == onnx.TensorProto.FLOAT for node in computing)


PARTS = {part.__name__: part for part in (bert, scaling, planted, right, peers, mend, overflow)}

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    if sys.argv[1:2] == ["--once"]:
        reference, example = build("bert")
        reference(*example)
        for file in sys.argv[2:]:
            ranked(reference, example, file)
    else:
        for part in sys.argv[1:] or PARTS:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                PARTS[part]()
