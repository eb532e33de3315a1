"""Ten things that each runtime refuses or gets wrong, of the kinds that the sweep finds.

A script without opcheck shows each in the runtime, and shows that it is gone after ``fix``.
"""

import http.server
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from playwright.sync_api import sync_playwright
from torch.nn import functional as F

import opcheck
from opcheck.runtimes.worker.client import Worker
from tests.runtimes.support import on
from tests.support import PROJECT, fails, randn

pytestmark = pytest.mark.slow
X, WIDE = randn(2, 3, 4), randn(3, 3).double()
WHOLE = (randn(3, 3) * 5).long()
BYTES = WHOLE.abs().byte()

# Each on a line of its own, by which its fail is known.
CASES = {
    "web": [
        (lambda x: x.relu(), WHOLE),
        (lambda x: x.tan(), WIDE),
        (lambda x: x.erf(), WIDE),
        (lambda x: x.triu(), BYTES),
        (lambda x: F.softplus(x), WIDE),
        (lambda x: F.leaky_relu(x), WIDE),
        (lambda x: F.elu(x), WIDE),
        (lambda x: x.atan(), WIDE),
        (lambda x: torch.addmm(x, x, x), WHOLE),
        (lambda x: torch.where(x, x.T, x), WHOLE > 0),
    ],
    "old": [
        (lambda x: x.cos(), WIDE),
        (lambda x: x.prod(1), WIDE),
        (lambda x: x.argmax(1), WHOLE),
        (lambda x: x.argmin(1), BYTES),
        (lambda x: x.triu(), WHOLE.int()),
        (lambda x: x + x.T, BYTES),
        (lambda x: x * x.T, BYTES),
        (lambda x: x.maximum(x.T), BYTES),
        (lambda x: x == x.T, BYTES),
        (lambda x: x < x.T, BYTES),
    ],
    "webgpu": [
        (lambda x: x.logsumexp(1), X * 100),
        (lambda x: F.pad(x, (-1, 2, 2, -1), "circular"), X[None]),
        (lambda x: F.max_pool2d(x, 2, return_indices=True)[1], X),
        (lambda x: F.max_pool3d(x, 2, return_indices=True)[1], X[None]),
        (lambda x: F.conv_transpose3d(x, x), X[None, None]),
        (lambda x: x @ x.T, torch.ones(3, 0)),
        (lambda x: x.amax(0), torch.ones(2, 0, 2)),
        (lambda x: x.relu(), WHOLE),
        (lambda x: x.erf(), WIDE),
        (lambda x: torch.addmm(x, x, x), WHOLE),
    ],
    "opencv": [
        (lambda x: F.interpolate(x, scale_factor=2.0), X),
        (lambda x: F.embedding_bag(torch.arange(3), x, torch.arange(2)), X[0]),
        (lambda x: F.interpolate(x, scale_factor=2.0), X[None, None]),
        (lambda x: F.interpolate(x, size=3, mode="trilinear"), X[None, None]),
        (lambda x: F.pad(x, (-1, 2, 2, -1), "circular"), X[None]),
        (lambda x: F.max_pool1d(x, 2, return_indices=True)[1], X),
        (lambda x: F.max_pool3d(x, 2, return_indices=True)[1], X[None]),
        (lambda x: F.fold(x, (3, 3), 2), randn(1, 8, 4)),
        (lambda x: x.softmax(0), WIDE),
        (lambda x: torch.view_as_real(x.stft(4, return_complex=True)), randn(16)),
    ],
}
SCRIPT = """
import sys, numpy
path = sys.argv[1]
numpy.save(path + ".npy", infer(path, dict(numpy.load(path + ".npz")))[0])
"""
IN_THE_PAGE = """async ([model, feeds]) => {
    ort.env.wasm.wasmPaths = location.origin + "/";
    const session = await ort.InferenceSession.create(new Uint8Array(model));
    const tensors = feeds.map(([name, type, dims, values]) =>
        [name, new ort.Tensor(type, type == "int64" ? values.map(BigInt) : values, dims)]);
    const got = await session.run(Object.fromEntries(tensors));
    return session.outputNames.map((name) => Array.from(got[name].data, Number));
}"""


class Each(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, *inputs):
        return [function(x) for function, x in zip(self.functions, inputs, strict=True)]


def right_in_a_plain_script(name, file, model, inputs, **changed):
    """For each output: whether the part of the file that computes it is right in the runtime."""
    runtime, options = on(name).values()
    with Worker(runtime, options) as worker:
        script = worker.describe().plain_code["default"] + SCRIPT
    whole = onnx.shape_inference.infer_shapes(onnx.load(file))
    ends = zip(whole.graph.input, whole.graph.output, inputs, model(*inputs), strict=True)
    for at, (start, end, x, expected) in enumerate(ends):
        part = onnx.utils.Extractor(whole).extract_model([start.name], [end.name])
        part.graph.initializer.extend(t for t in whole.graph.initializer if t.name == end.name)
        part.MergeFrom(onnx.ModelProto(**changed))
        onnx.save(part, path := f"{Path(file).stem}_{at}")
        np.savez(f"{path}.npz", **{start.name: x.numpy()})
        command = [options.get("python", sys.executable), "-E", "-c", script, Path(path).absolute()]
        got = not subprocess.run(command, capture_output=True).returncode and np.load(f"{path}.npy")
        yield np.shape(got) == expected.shape and np.allclose(got, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_ten_are_named_at_their_line_and_seven_mended(name):
    functions, inputs = zip(*CASES[name], strict=True)
    model, inputs = Each(functions).eval(), tuple(x.clone() for x in inputs)
    options = opcheck.Options(
        **on(name), probes=["example"], reproductions=False, keep_partial_fix=True
    )
    report = opcheck.check(model, inputs, options=options, f="plain.onnx")
    # So that it is the op that is refused, and not the format.
    before = list(right_in_a_plain_script(name, "plain.onnx", model, inputs, ir_version=9))
    assert before == [False] * 10, "the runtime has mended some of these"
    lines = [function.__code__.co_firstlineno for function in functions]
    assert sorted({result.location.line for result in fails(report)}) == lines, report
    assert name != "opencv" or {result.stage for result in fails(report)} == {"runtime"}

    report = opcheck.fix(model, inputs, "fixed.onnx", options=options)

    left = {result.location.line for result in fails(report)}
    after = list(right_in_a_plain_script(name, "fixed.onnx", model, inputs))
    print(f"{name}: {sum(after)} of 10 mended", after)
    assert after == [line not in left for line in lines], report
    assert sum(after) >= 7


def test_a_file_that_was_mended_for_the_web_is_right_in_chromium(request):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium on the PATH")
    functions, inputs = zip(*(CASES["web"][at] for at in (0, 2, 8)), strict=True)
    inputs = tuple(x.clone() for x in inputs)
    model, options = Each(functions).eval(), opcheck.Options(**on("web"))
    torch.onnx.export(model, inputs, "plain.onnx", verbose=False)
    assert opcheck.fix(model, inputs, "fixed.onnx", options=options, external_data=False).ok
    find = ["node", "-p", "path.dirname(require.resolve('onnxruntime-web'))"]
    built = Path(subprocess.check_output(find, cwd=PROJECT, text=True).strip())
    feeds = [
        [f"inputs_{at}", x.numpy().dtype.name, list(x.shape), x.flatten().tolist()]
        for at, x in enumerate(inputs)
    ]

    for file in (*built.glob("ort.wasm.min.js"), *built.glob("ort-wasm-simd-threaded.*")):
        Path(file.name).symlink_to(file)
    Path("index.html").write_text('<script src="ort.wasm.min.js"></script>')
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    request.addfinalizer(server.shutdown)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        with pytest.raises(Exception, match="Could not find an implementation"):
            page.evaluate(IN_THE_PAGE, [list(Path("plain.onnx").read_bytes()), feeds])
        outputs = page.evaluate(IN_THE_PAGE, [list(Path("fixed.onnx").read_bytes()), feeds])

    for actual, expected in zip(outputs, model(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected.flatten(), rtol=1e-9)
