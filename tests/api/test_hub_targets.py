"""``hf:ID``, on tiny random models in local folders, and on a stand-in for the Hub."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import opcheck
from opcheck.api import targets
from tests import files
from tests.support import command

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 4, "vocab_size": 99}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "ferry", "bridge", "was", "closed"]
OUTPUTS = ["last_hidden_state"]


def saved(name, kind, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**settings)).eval()
    model.save_pretrained(name)
    return model


def bert(kind="BertForSequenceClassification"):
    transformers.BertTokenizer({w: n for n, w in enumerate(WORDS)}).save_pretrained("bert")
    return saved("bert", kind, **SMALL, max_position_embeddings=64)


def session(path):
    opened = onnxruntime.InferenceSession(path)
    names = [output.name for output in opened.get_outputs()]
    return lambda **feeds: dict(zip(names, opened.run(None, feeds), strict=True))


def as_past(outputs):
    return {k.replace("present", "past_key_values"): v for k, v in outputs.items() if "." in k}


def test_the_example_comes_from_the_models_own_tokenizer_and_its_sizes_are_dynamic():
    bert()
    [part] = targets.load("hf:bert").parts()

    assert part.pretrained.tokenizer.decode(part.kwargs["input_ids"][0, :3]) == "[CLS] the ferry"
    assert part.kwargs["attention_mask"][1, -1] == 0
    shapes = part.export_kwargs["dynamic_shapes"]
    assert shapes["input_ids"] == {0: "batch_size", 1: "sequence_length"}
    assert part.export_kwargs["output_names"] == ["logits"]


def test_a_picture_model_is_exported_and_compared_with_no_script():
    saved("vit", "ViTForImageClassification", **SMALL, image_size=16, patch_size=8)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    Path("vit/preprocessor_config.json").write_text(json.dumps(settings))

    assert targets.load("hf:vit").kwargs["pixel_values"].abs().max() <= 1
    for words in (["fix", "hf:vit", "-o", "vit.onnx"], ["compare", "hf:vit", "vit.onnx"]):
        done = command(*words, "--probes", "example")
        assert (done.returncode, done.stderr) == (0, "")
        assert opcheck.Report.load("reports/vit.sarif").runs[0].whole_model.verdict == "pass"


@pytest.mark.slow
def test_a_file_with_fixed_sizes_and_no_head_is_compared_and_its_fault_placed():
    class Headless(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = bert("BertForMaskedLM").bert

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    def lose_the_activation(model):
        files.nodes(model, "Gelu")[0].op_type = "Relu"
        del files.nodes(model, "Relu")[0].attribute[:]

    example = torch.ones(1, 40, dtype=torch.int64), torch.arange(40).lt(30).long()[None]
    torch.onnx.export(Headless().eval(), example, "right.onnx", output_names=OUTPUTS)

    assert command("compare", "hf:bert", "right.onnx").returncode == 0
    report = opcheck.compare("hf:bert", (), files.edited("right.onnx", lose_the_activation))
    [fault] = [result for result in report.runs[0].nodes if result.verdict == "fail"]
    assert "layer.0.intermediate" in fault.module


@pytest.mark.slow
def test_a_mended_generator_has_a_cache_and_generates_past_its_window():
    settings = {"num_key_value_heads": 2, "sliding_window": 4, "initializer_range": 0.5}
    model = saved("tiny", "MistralForCausalLM", **SMALL, **settings)
    assert command("fix", "hf:tiny", "-o", "model.onnx").returncode == 0

    tokens = torch.randint(99, (1, 12))
    step, empty = session("model.onnx"), np.zeros((1, 2, 0, 4), np.float32)
    past = {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
    for at, expected in enumerate(model(tokens).logits[0].detach()):
        sizes = {"attention_mask": np.ones((1, at + 1), np.int64), "position_ids": [[at]]}
        outputs = step(input_ids=tokens[:, at : at + 1].numpy(), **sizes, **past)
        np.testing.assert_allclose(outputs["logits"][0, 0], expected, atol=1e-4)
        past = as_past(outputs)


@pytest.mark.slow
def test_a_model_with_an_encoder_is_mended_into_a_folder():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    model = saved("t5", "T5ForConditionalGeneration", **sizes, vocab_size=99)
    Path("file").touch()
    assert "needs a folder" in command("fix", "hf:t5", "-o", "file").stderr
    assert command("fix", "hf:t5", "-o", "out").returncode == 0

    text, tokens = np.random.default_rng(0).integers(99, size=(2, 1, 6))
    mask = np.ones_like(text)
    expected = model(torch.tensor(text), decoder_input_ids=torch.tensor(tokens)).logits.detach()
    [encoded] = session("out/encoder_model.onnx")(input_ids=text, attention_mask=mask).values()
    outputs = session("out/decoder_model.onnx")(
        input_ids=tokens[:, :1], encoder_hidden_states=encoded, encoder_attention_mask=mask
    )
    step, past = session("out/decoder_with_past_model.onnx"), {}
    for at in range(1, 6):
        past |= as_past(outputs)
        outputs = step(input_ids=tokens[:, at : at + 1], encoder_attention_mask=mask, **past)
        np.testing.assert_allclose(outputs["logits"][0, 0], expected[0, at], atol=1e-4)
    assert json.loads(Path("out/config.json").read_text())["use_cache"]


def test_sound_comes_from_the_feature_extractor_and_may_have_any_length():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (20, 8), "conv_kernel": (20, 8)}
    model = saved("voice", "Wav2Vec2ForCTC", **SMALL, **convolutions)
    # As in published checkpoints, which lack this weight that only training reads.
    del model.wav2vec2.masked_spec_embed
    model.save_pretrained("voice")
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained("voice")
    [part] = targets.load("hf:voice").parts()

    assert part.kwargs["input_values"].shape == (2, 10_000)
    assert part.export_kwargs["dynamic_shapes"]["input_values"][1] == "num_samples"


def test_code_that_comes_with_a_model_runs_only_if_asked_to(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    bert("BertModel")
    config = json.loads(Path("bert/config.json").read_text())
    config |= {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}
    Path("bert/config.json").write_text(json.dumps(config))
    code = "import transformers\nopen('ran', 'w').close()\nclass Own(transformers.BertModel): pass"
    Path("bert/own.py").write_text(code)

    done = command("check", "hf:bert")
    assert done.returncode == 2 and "--trust-remote-code" in done.stderr
    assert not Path("ran").exists()
    assert type(targets.load("hf:bert", trust_remote_code=True).model).__name__ == "Own"


def test_weights_that_would_be_random_are_refused():
    bert("BertModel")
    config = Path("bert/config.json")
    config.write_text(config.read_text().replace("BertModel", "BertForTokenClassification"))

    with pytest.raises(opcheck.InputError, match=r"lacks weights .* classifier\.bias"):
        opcheck.check("hf:bert")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It refuses each model, with the error code that its name holds."""
    from huggingface_hub import constants

    class Refusal(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401 if "Gated" in self.path else 404)
            self.send_header("X-Error-Code", self.path.split("/")[2])
            self.end_headers()

        def log_message(self, *parts):
            pass

    with HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield constants
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("us/RepoNotFound", "the Hub has no such model"),
        ("us/GatedRepo", "is gated. Accept its terms"),
        ("us/EntryNotFound", "has no config.json"),
        ("us/offline", "the Hub cannot be reached"),
        ("./no/such/folder", "There is no folder"),
        (".", "has no config.json"),
        ("", "names no model"),
    ],
)
def test_a_model_that_cannot_be_had_gets_a_plain_message(hub, name, message):
    hub.HF_HUB_OFFLINE = name.endswith("offline")
    done = command("check", f"hf:{name}")

    assert done.returncode == 2 and message in done.stderr
    assert done.stderr.count("\n") == 1


def test_without_transformers_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)

    assert "pip install 'opcheck[hf]'" in command("check", "hf:bert").stderr
