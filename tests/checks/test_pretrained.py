"""Pretrained models from huggingface.co. Run by ``nox -s models``."""

import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import opcheck
from opcheck import compile_openvino
from opcheck.config.options import THOROUGH_PROBES
from opcheck.fx import containers
from tests.runtimes.test_runtimes import run_blob_in_a_fresh_process
from tests.support import PROJECT, check, fails

pytestmark = pytest.mark.slow
FIVE = ["resnet50", "bert", "gpt2", "whisper_tiny", "smollm2_half"]


def checked(name, dynamic=False, **options):
    from benchmarks import pretrained

    model, args, settings = getattr(pretrained, name)(**({"dynamic": True} if dynamic else {}))
    report = opcheck.check(model, args, options=opcheck.Options(**options), **settings)
    print(report)
    return report


def share_passing(report):
    nodes = report.runs[0].nodes
    return sum(result.verdict == "pass" for result in nodes) / len(nodes)


def assert_clean(report):
    assert report.ok
    assert not fails(report)
    assert share_passing(report) >= 0.99
    assert report.runs[0].whole_model.verdict == "pass"


@pytest.mark.parametrize("name", FIVE)
def test_no_fail(name):
    assert_clean(checked(name))


@pytest.mark.parametrize("name", FIVE)
def test_no_error_when_dynamic_and_thorough(name):
    report = checked(name, dynamic=True, probes=THOROUGH_PROBES, reproductions=False)

    assert report.ok
    assert {"example", "shapes"} <= set(report.runs[0].whole_model.compared_on)


def test_a_tanh_gelu_in_bert_fails_exactly_its_twelve_nodes():
    failing = fails(checked("bert_with_tanh_gelu"))

    assert [result.op for result in failing] == ["aten.gelu.default"] * 12
    assert {Path(result.location.path).name for result in failing} == {"activations.py"}


def test_a_70b_llama_without_weights_in_under_8_gb():
    target = f"{PROJECT / 'benchmarks' / 'pretrained.py'}:llama_70b_without_weights"
    child = psutil.Popen([sys.executable, "-m", "opcheck", "check", target, "-o", "log.sarif"])
    peak = 0
    while child.poll() is None:
        try:
            family = [child, *child.children(recursive=True)]
            # Pages that forks share count once.
            peak = max(peak, sum(process.memory_full_info().pss for process in family))
        except psutil.Error:
            pass
        time.sleep(0.1)
    print(f"peak memory: {peak / 1e9:.2f} GB")

    assert child.returncode == 0
    assert share_passing(opcheck.Report.load("log.sarif")) >= 0.99
    assert peak < 8e9


@pytest.mark.parametrize("runtime", ["openvino", "openvino-fx"])
@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_no_false_alarm_on_openvino(name, runtime):
    assert_clean(checked(name, runtime=runtime))


@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_a_blob_in_a_fresh_process_matches_eager(name):
    from benchmarks import pretrained

    model, args, _ = getattr(pretrained, name)()

    Path("model.blob").write_bytes(compile_openvino(torch.export.export(model, args)))

    with torch.no_grad():
        expected = model(*args)
    actual = run_blob_in_a_fresh_process("model.blob", *args)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_minilm_in_int8_is_mended_to_20_db_at_under_45_percent_of_the_float_size():
    from benchmarks import compare_speed

    model, args, names = compare_speed.minilm()
    shapes = (({0: "batch", 1: "length"},) * 3,)
    wide = Path(compare_speed.export(model, args, dynamic_shapes=shapes, input_names=names))
    report = opcheck.fix(model, args, "fixed.onnx", source=compare_speed.int8(wide))
    assert report.ok and report.runs[0].precision.outputs[0].snr_db >= 20
    assert Path("fixed.onnx").stat().st_size < 0.45 * wide.stat().st_size


class DecodingStep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        self.llama = transformers.LlamaForCausalLM(config)

    def forward(self, ids, cache):
        output = self.llama(ids, past_key_values=cache, use_cache=True)
        return output.logits, output.past_key_values


def test_a_cache_of_transformers_is_named_and_once_registered_is_checked():
    import transformers

    model, cache, ids = DecodingStep().eval(), transformers.DynamicCache(), torch.tensor([[4, 5]])
    with torch.no_grad():
        model(torch.tensor([[1, 2, 3]]), cache)

    assert "Checked to be right with opcheck.register_container(" in str(check(model, ids, cache))
    with containers.registered(cache):
        assert check(model, ids, cache).runs[0].whole_model.verdict == "pass"
    assert cache.get_seq_length() == 3
