"""Providers and devices. ``nox -s gpu_wheel`` runs the tests that need onnxruntime-gpu."""

import os
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch

import opcheck
from opcheck.runtimes import providers
from opcheck.runtimes.onnx_runtime import OnnxRuntime
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.runtimes.worker.client import Worker
from tests.support import WRONG_GELU, Mlp, check, fails, randn

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
# It is in the plain package, and takes no standard op: a real provider that always falls back.
AZURE = "AzureExecutionProvider"
needs_azure = pytest.mark.skipif(
    AZURE not in onnxruntime.get_available_providers(), reason="needs a second provider"
)


def described(runtime, **options):
    with Worker(runtime, options) as worker:
        return worker.describe()


@pytest.fixture
def gpu_wheel(monkeypatch):
    """Workers import onnxruntime-gpu instead."""
    if not (folder := os.environ.get("OPCHECK_GPU_WHEEL")):
        pytest.skip("needs OPCHECK_GPU_WHEEL, a folder with onnxruntime-gpu")
    monkeypatch.syspath_prepend(folder)


@pytest.mark.slow
@pytest.mark.parametrize("provider", [CUDA, "TensorrtExecutionProvider"])
def test_a_provider_that_is_listed_but_cannot_start_is_bad_input(provider, gpu_wheel, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    with pytest.raises(opcheck.InputError, match=f"cannot start {provider}: .*(?i:lib|cuda)"):
        check(torch.sin, randn(3), providers=[provider])


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tf32", [0, 1])
def test_on_a_gpu_only_the_wrong_nodes_fail(tf32, gpu_wheel):
    report = check(Mlp(), randn(64, 8), table=WRONG_GELU, providers=[(CUDA, {"use_tf32": tf32})])

    assert [result.node for result in fails(report)] == ["gelu", "gelu_1"]
    assert not any(result.ran_on for result in report.results)


@needs_azure
def test_a_node_that_falls_back_to_the_cpu_says_so():
    report = check(torch.sin, randn(3), providers=[(AZURE, {"unused": 1}), CPU])

    assert [(r.verdict, r.ran_on) for r in report.runs[0].nodes] == [("pass", "CPU")]
    assert report.runs[0].runtime_settings[f"{AZURE}.unused"] == "1"
    assert "1 node ran on CPU" in str(report)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"custom_ops_library": "missing.so"}, "custom_ops_library cannot be loaded: .*missing.so"),
        ({f"{CUDA}.device_id": "1"}, f"for a provider that is not among {CPU}"),
    ],
)
def test_a_bad_option_is_bad_input_and_no_wrong_export(options, cause):
    with pytest.raises(opcheck.InputError, match=cause):
        check(torch.sin, randn(3), runtime_options=options)


def test_a_provider_is_a_name_or_a_pair():
    with pytest.raises(opcheck.InputError, match=r"a name or \(name, options\)"):
        opcheck.Options(providers=[{"device_id": 0}])


def test_tensorrt_is_told_false_where_a_node_must_not_run_in_16_bits(monkeypatch):
    name = "TensorrtExecutionProvider"
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [name])
    asked = providers.Providers(name, {f"{name}.trt_fp16_enable": "True"})

    assert asked.listed(exact=True) == [(name, {"trt_fp16_enable": "False"})]


def test_tf32_is_off_unless_asked_for_and_never_on_for_a_single_node(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    default, asked = (providers.Providers(CUDA, each) for each in ({}, {f"{CUDA}.use_tf32": "1"}))

    assert default.listed(exact=False) == asked.listed(exact=True) == [(CUDA, {"use_tf32": "0"})]
    assert asked.listed(exact=False) == [(CUDA, {"use_tf32": "1"})]
    assert (default.precision, asked.settings()["precision"]) == (None, "tf32")


@needs_azure
def test_an_error_that_leaves_the_device_unusable_counts_as_a_crash(monkeypatch):
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    runtime = OnnxRuntime({"providers": AZURE})
    session = runtime.load(onnx.parser.parse_model(text).SerializeToString(), "none")
    with pytest.raises(RuntimeError, match="missing"):
        session({})

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: 1 / 0)
    with pytest.raises(RuntimeFailure, match="the device stopped working") as raised:
        session({})
    assert raised.value.kind == "crash"


def test_an_overwritten_gpu_package_is_named_with_its_cure(monkeypatch, tmp_path):
    record = Path("onnxruntime_gpu-1.23.0.dist-info")
    record.mkdir()
    (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.23.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    cure = "pip uninstall -y onnxruntime onnxruntime-gpu"

    with pytest.raises(opcheck.InputError, match=cure):
        described("onnxruntime", providers=CUDA)
    assert cure in check(torch.sin, randn(3)).runs[0].caveats[0]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["AUTO", "HETERO:CPU"])
def test_a_virtual_device_of_openvino_computes_in_float32_and_names_the_real_one(device):
    pytest.importorskip("openvino")
    options = {"device": device, "NUM_STREAMS": "1"}

    report = check(
        Mlp(), randn(2, 8), table=WRONG_GELU, runtime="openvino", runtime_options=options
    )

    assert [result.node for result in fails(report)] == ["gelu", "gelu_1"]
    assert report.runs[0].runtime_settings["INFERENCE_PRECISION_HINT"] == "f32"
    assert report.runs[0].runtime_settings["EXECUTION_DEVICES"]


@pytest.fixture
def openvino_device():
    return pytest.importorskip("opcheck.runtimes.openvino.device")


def test_a_plain_gpu_is_the_first_of_several(openvino_device):
    available = ["CPU", "GPU.0", "GPU.1"]

    assert openvino_device._owners("GPU", available) == ["GPU"]
    assert openvino_device._owners("BATCH:GPU.1(4)", available) == ["BATCH", "GPU.1"]
    with pytest.raises(opcheck.InputError, match=r"'GPU\.2'"):
        openvino_device._owners("AUTO:GPU.2,CPU", available)


def test_a_device_without_float32_is_judged_at_float16(openvino_device):
    class LikeAnNpu(openvino_device.Device):
        def compile(self, model):
            if self.properties["INFERENCE_PRECISION_HINT"] == "f32":
                raise RuntimeError("Supported values: f16, i8")
            return super().compile(model)

    assert LikeAnNpu({}).describe().settings["INFERENCE_PRECISION_HINT"] == "f16"
    with pytest.raises(opcheck.InputError, match="Supported values"):
        LikeAnNpu({"INFERENCE_PRECISION_HINT": "f32"})
