"""Small random-weight models from transformers, in many families.

Each is a target, as in ``opcheck check benchmarks/architectures.py:mixtral``. Suffixes choose the
variant: ``mixtral_dynamic_half_opset23``.
"""

import re

import torch
import transformers

SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "moe_intermediate_size"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["decoder_attention_heads", "num_local_experts", "num_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "patch_size"], 8),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
    "vocab_size": 99,
    "image_size": 32,
}
CONVOLUTIONAL = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
WAVEFORM = {
    "conv_dim": [16, 16],
    "conv_stride": [5, 2],
    "conv_kernel": [10, 3],
    "num_feat_extract_layers": 2,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
# The default implementation calls an op that has no translation. olmoe keeps it.
EXPERTS = {"experts_implementation": "batched_mm"}
DETR = {
    "backbone_config": transformers.ResNetConfig(
        embedding_size=8, out_features=["stage4"], **CONVOLUTIONAL
    ),
    "num_queries": 5,
}

# By model type: the kind of input, and settings beyond the small ones.
FAMILIES = {
    "albert": ("encoder", {}),
    "roberta": ("encoder", {}),
    "electra": ("encoder", {}),
    "deberta-v2": ("encoder", {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "mpnet": ("encoder", {}),
    "convbert": ("encoder", {}),
    "roformer": ("encoder", {}),
    "modernbert": ("encoder", {"cls_token_id": 1, "sep_token_id": 1}),
    "fnet": ("tokens", {}),
    "clip_text_model": ("encoder", {}),
    "t5": ("translator", {}),
    "bart": ("translator", {}),
    "llama": ("decoder", {}),
    "mistral": ("decoder", {"sliding_window": None}),
    "qwen3": ("decoder", {}),
    "gemma": ("decoder", {}),
    "gemma2": ("encoder", {"sliding_window": 4, "use_cache": False}),
    "phi": ("decoder", {}),
    "gpt_neox": ("decoder", {}),
    "gptj": ("decoder", {"rotary_dim": 4}),
    "opt": ("decoder", {"word_embed_proj_dim": 32}),
    "bloom": ("decoder", {}),
    "cohere": ("decoder", {}),
    "mixtral": ("decoder", EXPERTS),
    "qwen2_moe": ("decoder", EXPERTS),
    "olmoe": ("decoder", {}),
    "mamba": ("tokens", {"state_size": 4, "use_cache": False}),
    "falcon_mamba": ("tokens", {"state_size": 4, "use_cache": False}),
    "rwkv": ("tokens", {"num_hidden_layers": 2, "attention_hidden_size": 32, "use_cache": False}),
    "vit": ("image", {}),
    "beit": ("image", {"use_relative_position_bias": True}),
    "dinov2": ("image", {}),
    "swin": (
        "image",
        {
            "embed_dim": 8,
            "depths": [2],
            "num_heads": [2],
            "window_size": 2,
            "patch_size": 4,
            "num_layers": 1,
        },
    ),
    "convnext": ("image", {**CONVOLUTIONAL, "patch_size": 4, "num_stages": 4}),
    "poolformer": ("image", CONVOLUTIONAL),
    "regnet": ("image", {**CONVOLUTIONAL, "groups_width": 4, "embedding_size": 8}),
    "mobilenet_v2": ("image", {"depth_multiplier": 0.25, "initializer_range": 0.3}),
    "segformer": ("image", {**CONVOLUTIONAL, "num_attention_heads": [1, 2, 2, 4]}),
    "yolos": ("detection", {"image_size": [32, 32], "num_detection_tokens": 5}),
    "detr": ("detection", DETR),
    "conditional_detr": ("detection", DETR),
    "wav2vec2": ("audio", WAVEFORM),
    "wavlm": ("audio", WAVEFORM),
    "wav2vec2-conformer": ("audio", {**WAVEFORM, "conv_depthwise_kernel_size": 3}),
    "audio-spectrogram-transformer": ("spectrogram", {"max_length": 24, "num_mel_bins": 24}),
}


class Plain(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        named = dict(zip(self.names, inputs, strict=True))
        if "decoder_input_ids" in named:
            named["use_cache"] = False
        outputs = self.model(**named)
        return (outputs.logits, outputs.pred_boxes) if "pred_boxes" in outputs else outputs[0]


class WithCache(torch.nn.Module):
    """One step of decoding, with the KV cache as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        ids, mask, keys, values = inputs
        cache = transformers.DynamicCache()
        cache.update(keys, values, 0)
        logits = self.model(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


def build(family, dynamic=False, half=False, opset=None):
    kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    defaults = transformers.AutoConfig.for_model(family)
    known = {*defaults.to_dict(), *defaults.attribute_map}
    small = {defaults.attribute_map.get(k, k): value for k, value in SMALL.items() if k in known}
    config = transformers.AutoConfig.for_model(family, **{**small, **settings})
    factory = {
        "decoder": transformers.AutoModelForCausalLM,
        "detection": transformers.AutoModelForObjectDetection,
    }.get(kind, transformers.AutoModel)
    dtype = torch.float16 if half else torch.float32
    model = factory.from_config(config).to(dtype).eval()
    module, inputs, axes = _wrap(model, kind, dtype)
    export = {"opset_version": opset, "dynamic_shapes": (tuple(axes),) if dynamic else None}
    return module.eval(), tuple(inputs), export


def _wrap(model, kind, dtype):
    ids = torch.randint(2, 99, (2, 6))
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    text = {0: "batch", 1: "length"}
    if kind == "decoder":
        with torch.no_grad():
            past = model(ids, use_cache=True).past_key_values.layers[0]
        inputs = [ids[:, :3].clone(), torch.ones(2, 9, dtype=torch.int64), past.keys, past.values]
        cached = {0: "batch", 2: "past"}
        return WithCache(model), inputs, [text, {0: "batch", 1: "total"}, cached, cached]
    named = {
        "tokens": {"input_ids": (ids, {0: "batch"})},
        "encoder": {"input_ids": (ids, text), "attention_mask": (mask, text)},
        "translator": {
            "input_ids": (ids, text),
            "attention_mask": (mask, text),
            "decoder_input_ids": (ids[:, :4].clone(), {0: "batch", 1: "decoded"}),
        },
        "audio": {"input_values": (torch.randn(2, 400, dtype=dtype), text)},
        "spectrogram": {"input_values": (torch.randn(2, 24, 24, dtype=dtype), {0: "batch"})},
    }.get(kind, {"pixel_values": (torch.randn(2, 3, 32, 32, dtype=dtype), {0: "batch"})})
    inputs, axes = zip(*named.values(), strict=True)
    return Plain(model, list(named)), inputs, axes


def target_name(family, dynamic, half, opset):
    return f"{family.replace('-', '_')}{'_dynamic' * dynamic}{'_half' * half}_opset{opset}"


def __getattr__(name):
    parts = re.fullmatch(r"(\w+?)(_dynamic)?(_half)?(?:_opset(\d+))?", name)
    families = {family.replace("-", "_"): family for family in FAMILIES}
    if not parts or parts[1] not in families:
        raise AttributeError(name)
    opset = int(parts[4]) if parts[4] else None
    return lambda: build(families[parts[1]], bool(parts[2]), bool(parts[3]), opset)
