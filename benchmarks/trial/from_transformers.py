"""Text, vision, audio and multimodal models from transformers, by model type."""

from functools import partial

import torch
import transformers

from benchmarks import architectures
from benchmarks.architectures import CONVOLUTIONAL, WAVEFORM
from benchmarks.trial.subject import IMAGE, Flat, Input, Subject, padding_mask, tokens

SMALL = {
    **architectures.SMALL,
    **dict.fromkeys(["n_layer", "n_layers", "num_encoder_layers"], 1),
    **dict.fromkeys(["n_head", "n_heads", "num_heads", "n_routed_experts"], 4),
    **dict.fromkeys(["projection_dim", "emb_dim", "input_embedding_size"], 32),
    **dict.fromkeys(["d_inner", "dff", "ffn_hidden_size"], 48),
    "decoder_start_token_id": 1,
    "use_cache": False,
}
TEXT = {"input_ids": tokens("batch", "length"), "attention_mask": padding_mask("batch", "length")}
DECODED = {"decoder_input_ids": tokens("batch", "decoded")}
PIXELS = {"pixel_values": IMAGE}
FEATURES = {"input_features": Input(("batch", "frames", 16))}
WAVE = {"input_values": Input(("batch", "samples"))}
SIZES = {"batch": 2, "length": 12, "decoded": 5, "height": 32, "width": 32}
SIZES |= {"samples": 400, "frames": 24}

RESNET = {"model_type": "resnet", "embedding_size": 8, **CONVOLUTIONAL}
STAGES = {"backbone_config": {**RESNET, "out_indices": [1, 2, 3, 4]}}
LAST_STAGES = {"backbone_config": {**RESNET, "out_indices": [2, 3, 4]}, "num_queries": 5}
LAST_STAGE = {"backbone_config": {**RESNET, "out_indices": [4]}, "num_queries": 5}
FIRST_STAGE = {"backbone_config": {**RESNET, "out_indices": [1]}, "num_queries": 5}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4}

# By model type: the inputs, settings beyond the small ones, and the Auto class if not AutoModel.
FAMILIES = {
    **dict.fromkeys(
        [
            "biogpt",
            "bitnet",
            "canine",
            "ctrl",
            "deberta",
            "diffllama",
            "doge",
            "ernie",
            "eurobert",
            "falcon",
            "flaubert",
            "glm4",
            "gpt_bigcode",
            "gpt_oss",
            "granitemoe",
            "ibert",
            "layoutlm",
            "markuplm",
            "megatron-bert",
            "mobilebert",
            "mpt",
            "nemotron",
            "nystromformer",
            "olmo2",
            "openai-gpt",
            "persimmon",
            "phi3",
            "rembert",
            "roc_bert",
            "stablelm",
            "starcoder2",
            "xglm",
            "xlm",
            "yoso",
            "apertus",
            "nomic_bert",
            "gemma3_text",
            "jetmoe",
        ],
        (TEXT, {}),
    ),
    "big_bird": (TEXT, {"attention_type": "original_full"}),
    "codegen": (TEXT, {"rotary_dim": 4}),
    "deepseek_v3": (TEXT, LATENT),
    "esm": (TEXT, {"position_embedding_type": "rotary", "mask_token_id": 2}),
    "gpt_neo": (TEXT, {"attention_types": [[["local"], 1]], "window_size": 4}),
    "lfm2": (TEXT, {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),
    "longformer": (TEXT, {"attention_window": 4}),
    "luke": (TEXT, {"entity_vocab_size": 9}),
    "mamba2": (TEXT, {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4}),
    "recurrent_gemma": (TEXT, {"lru_width": 32}),
    "squeezebert": (TEXT, {}),
    "xlnet": (TEXT, {"d_head": 8}),
    **dict.fromkeys(
        ["blenderbot", "longt5", "m2m_100", "marian", "pegasus_x", "umt5", "switch_transformers"],
        (TEXT | DECODED, {}),
    ),
    **dict.fromkeys(["dinov3_vit", "ijepa", "pixio", "vitdet", "mlcd_vision_model"], (PIXELS, {})),
    "led": (TEXT | DECODED, {"attention_window": 4}),
    "mobilenet_v1": (PIXELS, {"depth_multiplier": 0.25}),
    "swin2sr": (
        PIXELS,
        {"embed_dim": 8, "depths": [1], "num_heads": [2], "patch_size": 1, "window_size": 4},
        "ImageToImage",
    ),
    "glpn": (PIXELS, {**CONVOLUTIONAL, "num_attention_heads": [1, 2, 2, 4]}, "DepthEstimation"),
    "dpt": (
        PIXELS,
        {
            "num_hidden_layers": 2,
            "backbone_out_indices": [0, 1],
            "neck_hidden_sizes": [8, 16],
            "reassemble_factors": [2, 1],
            "fusion_hidden_size": 16,
        },
        "DepthEstimation",
    ),
    "upernet": (PIXELS, {**STAGES, "use_auxiliary_head": False}, "SemanticSegmentation"),
    "deformable_detr": (PIXELS, {**FIRST_STAGE, "num_feature_levels": 1}),
    "table-transformer": (PIXELS, LAST_STAGE, "ObjectDetection"),
    "dab-detr": (PIXELS, LAST_STAGE, "ObjectDetection"),
    "rt_detr": (
        PIXELS,
        {
            **LAST_STAGES,
            "encoder_in_channels": [16, 24, 32],
            "decoder_in_channels": [32] * 3,
            "encoder_hidden_dim": 32,
        },
        "ObjectDetection",
    ),
    "superpoint": (
        PIXELS,
        {"encoder_hidden_sizes": [8] * 4, "decoder_hidden_size": 16, "descriptor_decoder_dim": 16},
        "KeypointDetection",
    ),
    **dict.fromkeys(["siglip", "owlvit", "chinese_clip"], (TEXT | PIXELS, {})),
    "timesformer": ({"pixel_values": Input(("batch", 4, 3, 32, 32))}, {"num_frames": 4}),
    "videomae": ({"pixel_values": Input(("batch", 4, 3, 32, 32))}, {"num_frames": 4}),
    **dict.fromkeys(["hubert", "data2vec-audio", "sew", "sew-d"], (WAVE, WAVEFORM)),
    "wav2vec2-bert": (FEATURES, {"feature_projection_input_dim": 16}),
    "parakeet_encoder": (
        FEATURES,
        {"num_mel_bins": 16, "subsampling_conv_channels": 8, "num_key_value_heads": 4},
    ),
    "speech_to_text": (FEATURES | DECODED, {"input_feat_per_channel": 16, "conv_channels": 16}),
    "moonshine": ({"input_values": Input(("batch", "long_samples"))} | DECODED, {}),
    "dac": (
        {"input_values": Input(("batch", 1, "samples"))},
        {
            "encoder_hidden_size": 4,
            "decoder_hidden_size": 8,
            "downsampling_ratios": [2],
            "n_codebooks": 2,
            "codebook_size": 16,
        },
    ),
    "patchtst": ({"past_values": Input(("batch", 32, 1))}, {"patch_length": 4, "patch_stride": 4}),
    "patchtsmixer": ({"past_values": Input(("batch", 32, 1))}, {}),
}
SIZES["long_samples"] = 2000


def small_settings(defaults):
    known = {*defaults.to_dict(), *defaults.attribute_map}
    small = {defaults.attribute_map.get(k, k): value for k, value in SMALL.items() if k in known}
    for part in {"text_config", "vision_config"} & known:
        small[part] = small_settings(getattr(defaults, part))
    return small


def build(family, inputs, settings, task=""):
    small = small_settings(transformers.AutoConfig.for_model(family))
    config = transformers.AutoConfig.for_model(family, **{**small, **settings})
    model = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel").from_config(
        config
    )

    def call(model, *tensors):
        outputs = model(**dict(zip(inputs, tensors, strict=True))).values()
        return [each for each in outputs if isinstance(each, torch.Tensor) and each.ndim][:2]

    used = {size for each in inputs.values() for size in each.shape}
    return Subject(Flat(model, call), inputs, {k: v for k, v in SIZES.items() if k in used})


MODELS = {
    family.replace("-", "_"): partial(build, family, *rest) for family, rest in FAMILIES.items()
}
