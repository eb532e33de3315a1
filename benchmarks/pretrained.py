"""Pretrained models as opcheck targets, for instance ``benchmarks/pretrained.py:bert``."""

import torch
import transformers
from onnxscript import opset20 as op

TOKENS = 128
DYNAMIC = torch.export.Dim.DYNAMIC


class FirstOutput(torch.nn.Module):
    """Takes positional inputs, and returns one tensor instead of a transformers record."""

    def __init__(self, model, names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


def _target(model, inputs, dynamic_axes, dynamic, name, **fixed):
    wrapper = type(name, (FirstOutput,), {})(model, list(inputs), **fixed).eval()
    settings = {"dynamic_shapes": (tuple(dynamic_axes),)} if dynamic else {}
    return wrapper, tuple(inputs.values()), settings


def _tokens(model, dynamic, length=TOKENS, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shape = (2 if dynamic else 1, length)
    return torch.randint(1000, model.config.vocab_size - 2000, shape, generator=generator).to(
        device
    )


def _text_model(model, name, dynamic, length=TOKENS, **fixed):
    ids = _tokens(model, dynamic, length, model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return _target(model, inputs, [{0: "batch", 1: "length"}] * 2, dynamic, name, **fixed)


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def resnet50(dynamic=False, batch=1):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = {"pixel_values": _noise(2 if dynamic else batch, 3, 224, 224)}
    return _target(model, inputs, [{0: DYNAMIC}], dynamic, "ResNet50")


def resnet50_backbone(dynamic=False):
    model = transformers.AutoModel.from_pretrained("microsoft/resnet-50")
    inputs = {"pixel_values": _noise(1 + dynamic, 3, 224, 224)}
    return _target(model, inputs, [{0: DYNAMIC}], dynamic, "ResNet50Backbone")


def bert(dynamic=False):
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    return _text_model(model, "Bert", dynamic)


def distilbert(dynamic=False):
    model = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    return _text_model(model, "DistilBert", dynamic)


def gpt2(dynamic=False):
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    return _text_model(model, "Gpt2", dynamic, use_cache=False)


def whisper_tiny(dynamic=False):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    ids = _tokens(model, dynamic, 16)
    inputs = {"input_features": _noise(len(ids), 80, 3000), "decoder_input_ids": ids}
    axes = [{0: "batch"}, {0: "batch", 1: "length"}]
    return _target(model, inputs, axes, dynamic, "WhisperTiny", use_cache=False)


def smollm2_half(dynamic=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float16
    )
    return _text_model(model, "SmolLM2", dynamic, length=32, use_cache=False)


def tanh_gelu(self, approximate: str = "none"):
    return op.Gelu(self, approximate="tanh")


def bert_with_tanh_gelu():
    model, args, _ = bert()
    return model, args, {"custom_translation_table": {torch.ops.aten.gelu.default: tanh_gelu}}


def _llama_without_weights(name, hidden, inner, layers, heads):
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).half()
    return _text_model(model, name, dynamic=False, length=16, use_cache=False)


def llama_8b_without_weights():
    return _llama_without_weights("Llama8B", 4096, 14336, 32, 32)


def llama_70b_without_weights(layers=80):
    return _llama_without_weights("Llama70B", 8192, 28672, layers, 64)
