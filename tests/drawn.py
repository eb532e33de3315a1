"""Runs with graphs, for the tests of pictures and pages. Nothing here needs torch."""

import os
from xml.etree import ElementTree

from msgspec.structs import replace

from opcheck import Run
from opcheck.results.mending import Change, Mending
from opcheck.results.precision import Exclusion, LayerCost, OutputNoise, PrecisionLoss
from opcheck.results.records import Element, GraphNode, Mismatch, ValueInfo
from tests import logs

MISMATCH = Mismatch(
    output=0,
    count=3,
    total=16,
    max_error=0.0314159,
    excess=271.8,
    criterion="rtol=0.001, atol=0",
    elements=(Element((0, 3), 1.2659159, 1.2345001, 0.000116),),
    histogram=(10, 2, 1, 0, 1, 2, 0),
)
ONNX = "node (float[2,8] input_0) => (float[2,8] output_0) { Constant <value = 0.7071> }"
MARKUP = "</script><img src=x onerror=alert(1)>\"'&lt;]]> \\N \\l {a|b} [bold red]${x}"
_VALUES = (ValueInfo("float32", (2, 8), (8, 1)),)


def decoder(layers=4, width=15, failing=(), model="Decoder", in_modules=True):
    """Each layer is an attention and an MLP of ``width`` nodes each, and reads one mask."""
    graph = [
        GraphNode(name="p_weight", kind="placeholder", target="mask.weight", role="parameter"),
        GraphNode(name="x", kind="placeholder", target="x", role="input", values=_VALUES),
        _call("mask", "aten.where.self", ("x", "p_weight"), ""),
    ]
    last = "x"
    for layer in range(layers):
        for part, op in (("attention", "aten.matmul.default"), ("mlp", logs.GELU)):
            for step in range(width):
                reads = (last, "mask") if (part, step) == ("attention", 0) else (last,)
                module = f"layers.{layer}.{part}" if in_modules else ""
                graph.append(_call(last := f"{part}_{layer}_{step}", op, reads, module))
    results = [_result(node, node.name in failing) for node in graph[2:]]
    graph.append(GraphNode(name="output", kind="output", target="output", inputs=(last,)))
    whole = logs.model_fail(*failing, explained_by_nodes=True) if failing else logs.model_ok()
    return Run(model=model, runtime="onnxruntime", results=(*results, whole), graph=tuple(graph))


def full_of_markup():
    place = logs.at(MARKUP, path=f"{MARKUP}.py".replace("/", "_"))
    texts = dict.fromkeys(("trigger", "attribution", "reproduction", "workaround"), MARKUP)
    found = logs.finding(symptom="is rejected", quoted_error=f"{MARKUP}\x1b[2J\x00", **texts)
    name = MARKUP.replace("/", "")
    result = logs.fail(name, MARKUP, [found], location=place, onnx=MARKUP, module=MARKUP)
    node = replace(_call(name, MARKUP, ("x",), MARKUP), arguments=MARKUP, location=place)
    graph = (_call("x", "\x00", (), MARKUP), node)
    return Run(model=MARKUP, runtime=MARKUP, results=(result,), graph=graph, errors=(MARKUP,))


def quantized():
    layers = tuple(
        LayerCost(
            module=f"layers.{n}.mlp", snr_db=db, onnx_nodes=(f"MatMul_{n}",), location=logs.at()
        )
        for n, db in enumerate([13.8, 19.0, 25.5, 48.0])
    )
    output = OutputNoise(name="logits", snr_db=11.2, worst_channel="[:, 4]", worst_channel_snr_db=2)
    names = Exclusion(nodes=("MatMul_0", "MatMul_1", "MatMul_2"))
    loss = PrecisionLoss(kind="int8", outputs=(output,), layers=layers, exclusion=names)
    return replace(decoder(1, 2, model="Small"), root=os.getcwd(), file="int8.onnx", precision=loss)


def mended():
    place = {"nodes": ("mlp_0_1",), "module": "layers.0.mlp", "location": logs.at()}
    change = Change(op=logs.GELU, done="Decomposed", added_nodes=2, snippet="table = {}", **place)
    mending = Mending(written=True, changes=(change,), seconds_before=0.0012, seconds_after=0.0013)
    run = replace(decoder(1, 2), file="fixed.onnx", mending=mending)
    results = (replace(r, mended="Decomposed") if r.node == "mlp_0_1" else r for r in run.results)
    return replace(run, results=tuple(results))


def svg_texts(path):
    """Raises unless the file is well-formed XML."""
    found = ElementTree.parse(path).iterfind(".//{*}text")
    return [" ".join((element.text or "").split()) for element in found]


def _call(name, op, inputs, module):
    return GraphNode(
        name=name,
        kind="call_function",
        target=op,
        arguments=", ".join([*inputs, "0.125"]),
        inputs=inputs,
        values=_VALUES,
        module=module,
        location=logs.at(),
    )


def _result(node, fails):
    if not fails:
        return logs.ok(node.name, node.target, module=node.module, compared_on=("example",))
    found = logs.finding(mismatch=MISMATCH, reproduction="repros/gelu-1")
    return logs.fail(node.name, node.target, [found], module=node.module, onnx=ONNX)
