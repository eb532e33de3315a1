"""Autoencoders, U-Nets and diffusion transformers from diffusers."""

from functools import partial

import diffusers
import torch

from benchmarks.trial.subject import Flat, Input, Subject

SIZES = {"batch": 2, "frames": 5, "height": 8, "width": 12, "length": 7, "samples": 64}
TIME = {"timestep": Input(("batch",), lambda size: torch.rand(size) * 10)}
PROMPT = {"encoder_hidden_states": Input(("batch", "length", 16))}
POOLED = Input(("batch", 16))
PICTURE = Input(("batch", 4, "height", "width"))
SQUARE = Input(("batch", 4, 8, 8))
CLIP = Input(("batch", 4, "frames", "height", "width"))
WAVE = Input(("batch", 4, "samples"))
MASK = Input(("batch", "length"), torch.ones)

CHANNELS = {"in_channels": 4, "out_channels": 4}
BLOCKS = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}
PATCHES = {**HEADS, "out_channels": 4, "sample_size": 8}


def build(name, inputs, method="forward", **settings):
    def call(model, *tensors):
        named = dict(zip(inputs, tensors, strict=True))
        return getattr(model, method)(**named, return_dict=False)

    used = {size for each in inputs.values() for size in each.shape}
    model = Flat(getattr(diffusers, name)(**settings), call)
    return Subject(model, inputs, {k: v for k, v in SIZES.items() if k in used})


def denoiser(name, latents, more=(), **settings):
    inputs = {"hidden_states": latents, **TIME, **PROMPT, **dict(more)}
    return partial(build, name, inputs, **settings)


MODELS = {
    "autoencoder_kl": partial(build, "AutoencoderKL", {"sample": PICTURE}, **CHANNELS, **BLOCKS),
    "vq_model": partial(build, "VQModel", {"sample": PICTURE}, **CHANNELS, **BLOCKS),
    "autoencoder_tiny": partial(
        build,
        "AutoencoderTiny",
        {"x": PICTURE},
        "decode",
        decoder_block_out_channels=(8, 8),
        num_decoder_blocks=(1, 1),
    ),
    "autoencoder_dc": partial(
        build,
        "AutoencoderDC",
        {"sample": PICTURE},
        in_channels=4,
        latent_channels=4,
        attention_head_dim=4,
        encoder_block_types=("ResBlock", "EfficientViTBlock"),
        **{f"{side}coder_block_out_channels": (8, 16) for side in ("en", "de")},
        **{f"{side}coder_layers_per_block": (1, 1) for side in ("en", "de")},
        **{f"{side}coder_qkv_multiscales": ((), (3,)) for side in ("en", "de")},
    ),
    "oobleck": partial(
        build,
        "AutoencoderOobleck",
        {"z": WAVE},
        "decode",
        encoder_hidden_size=8,
        downsampling_ratios=[2],
        channel_multiples=[1],
        decoder_channels=8,
        decoder_input_channels=4,
    ),
    "cogvideox_vae": partial(
        build,
        "AutoencoderKLCogVideoX",
        {"z": Input(("batch", 4, 2, "height", "width"))},
        "decode",
        down_block_types=("CogVideoXDownBlock3D",),
        up_block_types=("CogVideoXUpBlock3D",),
        latent_channels=4,
        **BLOCKS,
    ),
    "wan_vae": partial(
        build,
        "AutoencoderKLWan",
        {"z": Input(("batch", 4, 1, "height", "width"))},
        "decode",
        base_dim=4,
        z_dim=4,
        dim_mult=[1],
        num_res_blocks=1,
        temperal_downsample=[],
    ),
    "unet_1d": partial(
        build,
        "UNet1DModel",
        {"sample": WAVE, **TIME},
        **CHANNELS,
        block_out_channels=(8, 16),
        time_embedding_type="positional",
        use_timestep_embedding=True,
        down_block_types=("DownResnetBlock1D",) * 2,
        up_block_types=("UpResnetBlock1D",),
        mid_block_type="MidResTemporalBlock1D",
        out_block_type="OutConv1DBlock",
        act_fn="mish",
    ),
    "unet_3d": partial(
        build,
        "UNet3DConditionModel",
        {"sample": CLIP, **TIME, **PROMPT},
        **BLOCKS,
        down_block_types=("DownBlock3D",),
        up_block_types=("UpBlock3D",),
        cross_attention_dim=16,
        attention_head_dim=4,
    ),
    "controlnet": partial(
        build,
        "ControlNetModel",
        {"sample": PICTURE, **TIME, **PROMPT, "controlnet_cond": PICTURE},
        **BLOCKS,
        down_block_types=("DownBlock2D",),
        conditioning_channels=4,
        conditioning_embedding_out_channels=(8,),
        cross_attention_dim=16,
        attention_head_dim=2,
    ),
    "dit": partial(
        build,
        "DiTTransformer2DModel",
        {
            "hidden_states": SQUARE,
            **TIME,
            "class_labels": Input(("batch",), partial(torch.randint, 9)),
        },
        **PATCHES,
    ),
    "prior": partial(
        build,
        "PriorTransformer",
        {
            "hidden_states": POOLED,
            **TIME,
            "proj_embedding": POOLED,
            "encoder_hidden_states": Input(("batch", 7, 16)),
        },
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=8,
        embedding_dim=16,
        num_embeddings=7,
    ),
    "pixart": denoiser(
        "PixArtTransformer2DModel", PICTURE, **PATCHES, cross_attention_dim=16, caption_channels=16
    ),
    "sd3": denoiser(
        "SD3Transformer2DModel",
        PICTURE,
        {"pooled_projections": POOLED},
        **PATCHES,
        joint_attention_dim=16,
        caption_projection_dim=16,
        pooled_projection_dim=16,
    ),
    "sana": denoiser(
        "SanaTransformer2DModel",
        PICTURE,
        **PATCHES,
        num_cross_attention_heads=2,
        cross_attention_head_dim=8,
        cross_attention_dim=16,
        caption_channels=16,
    ),
    "flux": denoiser(
        "FluxTransformer2DModel",
        Input(("batch", "samples", 4)),
        {
            "pooled_projections": POOLED,
            "img_ids": Input(("samples", 3)),
            "txt_ids": Input(("length", 3)),
        },
        **HEADS,
        num_single_layers=1,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 2, 2),
    ),
    "auraflow": denoiser(
        "AuraFlowTransformer2DModel",
        PICTURE,
        **CHANNELS,
        num_mmdit_layers=1,
        num_single_dit_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        caption_projection_dim=16,
    ),
    "cogvideox": denoiser(
        "CogVideoXTransformer3DModel",
        Input(("batch", 2, 4, "height", "width")),
        **HEADS,
        time_embed_dim=8,
        text_embed_dim=16,
        sample_width=12,
        sample_height=8,
        sample_frames=5,
        max_text_seq_length=7,
    ),
    "wan": denoiser(
        "WanTransformer3DModel", CLIP, **HEADS, out_channels=4, text_dim=16, freq_dim=8, ffn_dim=16
    ),
    "mochi": denoiser(
        "MochiTransformer3DModel",
        CLIP,
        {"encoder_attention_mask": MASK},
        **HEADS,
        pooled_projection_dim=16,
        text_embed_dim=16,
        time_embed_dim=8,
    ),
    "latte": denoiser(
        "LatteTransformer3DModel",
        Input(("batch", 4, 3, 8, 8)),
        **PATCHES,
        patch_size=2,
        cross_attention_dim=16,
        caption_channels=16,
        norm_type="ada_norm_single",
        video_length=3,
    ),
    "cogview4": denoiser(
        "CogView4Transformer2DModel",
        PICTURE,
        dict.fromkeys(["original_size", "target_size", "crop_coords"], Input(("batch", 2))),
        **PATCHES,
        text_embed_dim=16,
        time_embed_dim=8,
        condition_dim=4,
    ),
}
