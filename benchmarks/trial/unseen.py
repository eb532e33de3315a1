"""The architectures of the present trial. No other test or benchmark uses them."""

from functools import partial

from benchmarks.architectures import CONVOLUTIONAL, WAVEFORM
from benchmarks.trial import from_timm, from_transformers
from benchmarks.trial.from_transformers import DECODED, FEATURES, LATENT, PIXELS, TEXT, WAVE
from benchmarks.trial.generator import Generator
from benchmarks.trial.subject import Input

TIMM = {
    "convformer": "convformer_s18",
    "eca_resnext": "eca_resnext26ts",
    "efficientnetv2": "tf_efficientnetv2_b0",
    "fbnetc": "fbnetc_100",
    "fbnetv3": "fbnetv3_b",
    "gernet": "gernet_s",
    "hardcorenas": "hardcorenas_a",
    "lcnetv2": "lcnetv2_small",
    "poolformerv2": "poolformerv2_s12",
    "regnetz": "regnetz_b16",
    "seresnext": "seresnext26ts",
    "spnasnet": "spnasnet_100",
    "resnet_q": "resnet51q",
    "semnasnet": "semnasnet_050",
    "tinynet": "tinynet_e",
    "twins": "twins_svt_small",
}
TIMM_SIZED = {
    "beit3": ("beit3_base_patch16_224", 32, {"depth": 1}),
    "coatnext": ("coatnext_nano_rw_224", 64, {}),
    "efficientvit_msra": ("efficientvit_m0", 64, {}),
    "flexivit": ("flexivit_small", 32, {"depth": 1}),
    "gcvit": ("gcvit_xxtiny", 64, {}),
    "gmixer": ("gmixer_12_224", 64, {}),
    "maxxvit": ("maxxvit_rmlp_nano_rw_256", 64, {}),
    "mvitv2": ("mvitv2_tiny", 64, {}),
    "naflexvit": ("naflexvit_base_patch16_map", 64, {"depth": 1}),
    "sebotnet": ("sebotnet33ts_256", 64, {}),
    "swinv2_cr": ("swinv2_cr_tiny_224", 64, {}),
    "vit_hybrid": ("vit_tiny_r_s16_p8_224", 64, {"depth": 1}),
}

CLIP = {"pixel_values": Input(("batch", 4, 3, 32, 32))}
ENCODERS = ["bert-generation", "camembert", "data2vec-text", "gte", "jina_embeddings_v3", "mra"]
ENCODERS += ["roberta-prelayernorm", "xlm-roberta-xl"]
DECODERS = ["arcee", "ernie4_5", "flex_olmo", "glm", "gpt_neox_japanese", "granitemoeshared"]
DECODERS += ["hunyuan_v1_dense", "jais2", "nanochat", "olmo", "seed_oss", "vaultgemma"]
HYBRID = {"num_hidden_layers": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
LINEAR = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
TRANSFORMERS = {
    **dict.fromkeys(ENCODERS + DECODERS, (TEXT, {})),
    "bamba": (TEXT, {**HYBRID, **MAMBA, "attn_layer_indices": [1]}),
    "falcon_h1": (TEXT, {**MAMBA, "mamba_d_ssm": 64}),
    "jamba": (TEXT, {**HYBRID, "attn_layer_period": 2, "attn_layer_offset": 1}),
    "minimax": (TEXT, {**HYBRID, "block_size": 4}),
    "qwen3_next": (
        TEXT,
        {**HYBRID, **LINEAR, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "deepseek_v2": (TEXT, LATENT),
    "esmc": (TEXT, {"num_key_value_heads": 4}),
    "xmod": (TEXT, {"default_language": "en_XX"}),
    "imagegpt": (TEXT, {}),
    **dict.fromkeys(
        ["blenderbot-small", "mbart", "mt5", "mvp", "pegasus", "plbart"], (TEXT | DECODED, {})
    ),
    "bigbird_pegasus": (TEXT | DECODED, {"attention_type": "original_full"}),
    "nllb-moe": (TEXT | DECODED, {"encoder_sparse_step": 1, "decoder_sparse_step": 1}),
    **dict.fromkeys(
        ["aimv2_vision_model", "data2vec-vision", "dinov2_with_registers", "vit_msn"], (PIXELS, {})
    ),
    "tipsv2_vision_model": (PIXELS, {}),
    "dinov3_convnext": (PIXELS, CONVOLUTIONAL),
    "pvt": (PIXELS, {**CONVOLUTIONAL, "num_attention_heads": [1, 2, 2, 4]}),
    "swinv2": (PIXELS, {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}),
    "vivit": (CLIP, {"num_frames": 4, "tubelet_size": [2, 8, 8]}),
    **dict.fromkeys(["altclip", "blip", "clipseg", "metaclip_2"], (TEXT | PIXELS, {})),
    **dict.fromkeys(["unispeech", "unispeech-sat"], (WAVE, WAVEFORM)),
    "lasr_encoder": (
        FEATURES,
        {"num_mel_bins": 16, "subsampling_conv_channels": 8, "num_key_value_heads": 4},
    ),
}

WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GENERATORS = {
    **{name: {} for name in ("granite", "helium", "ministral3", "qwen2", "smollm3", "hyperclovax")},
    **dict.fromkeys(["cohere2", "cwm", "exaone4", "ministral", "olmo3"], WINDOWED),
    **{name: {} for name in ("hunyuan_v1_moe", "minimax_m2", "phimoe", "qwen3_moe", "solar_open")},
    "afmoe": {**WINDOWED, "num_dense_layers": 1},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2},
    "glm4_moe": {},
    "minicpm3": LATENT,
}

MODELS = {
    "timm": {
        **{name: partial(from_timm.build, name, member) for name, member in TIMM.items()},
        **{
            name: partial(from_timm.build, name, member, side, side, img_size=side, **settings)
            for name, (member, side, settings) in TIMM_SIZED.items()
        },
    },
    "transformers": {
        family.replace("-", "_"): partial(from_transformers.build, family, *rest)
        for family, rest in TRANSFORMERS.items()
    },
    "generator": {
        family: partial(Generator, family, num_hidden_layers=2, **settings)
        for family, settings in GENERATORS.items()
    },
}
