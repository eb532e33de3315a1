"""Image classifiers from timm, one of each family."""

from functools import partial

import timm

from benchmarks.trial.subject import IMAGE, Flat, Subject
from benchmarks.trial.weights import drop_repeats

# By family: the smallest member. These take images of 64 by 96 pixels as they are.
CONVOLUTIONAL = {
    "convmixer": "convmixer_768_32",
    "convnextv2": "convnextv2_atto",
    "cpubone": "cpubone_nano",
    "cspnet": "cs3darknet_focus_s",
    "cspnext": "cspnext_tiny",
    "davit": "davit_tiny",
    "dla": "dla46_c",
    "dpn": "dpn48b",
    "ecaresnet": "ecaresnet26t",
    "edgenext": "edgenext_xx_small",
    "efficientvit": "efficientvit_b0",
    "efficientvim": "efficientvim_m1",
    "emo": "emo_1m",
    "evonorm": "resnetv2_50d_evos",
    "fasternet": "fasternet_t0",
    "fastvit": "fastvit_t8",
    "focalnet": "focalnet_tiny_srf",
    "gcresnet": "gcresnext26ts",
    "ghostnet": "ghostnetv2_100",
    "iformer": "iformer_t",
    "inception_next": "inception_next_atto",
    "lcnet": "lcnet_035",
    "lowformer": "lowformer_b0",
    "mambaout": "mambaout_femto",
    "caformer": "caformer_s18",
    "mixnet": "tf_mixnet_s",
    "condconv": "efficientnet_cc_b0_4e",
    "mobilenetv4": "mobilenetv4_hybrid_medium",
    "mobileone": "mobileone_s1",
    "mobilevit": "mobilevit_xxs",
    "mobilevitv2": "mobilevitv2_050",
    "nextvit": "nextvit_small",
    "nfnet": "eca_nfnet_l0",
    "pvt_v2": "pvt_v2_b0",
    "rdnet": "rdnet_tiny",
    "repghost": "repghostnet_050",
    "repvgg": "repvgg_a0",
    "repvit": "repvit_m0_9",
    "res2net": "res2net50_48w_2s",
    "resnest": "resnest14d",
    "resnetblur": "resnetblur18",
    "bit": "resnetv2_50x1_bit",
    "rexnet": "rexnet_100",
    "selecsls": "selecsls42",
    "senet": "legacy_seresnet18",
    "sequencer": "sequencer2d_s",
    "shvit": "shvit_s1",
    "sknet": "skresnet18",
    "starnet": "starnet_s050",
    "swiftformer": "swiftformer_xs",
    "tiny_vit": "tiny_vit_5m_224",
    "tinynext": "tinynext_t",
    "tresnet": "tresnet_m",
    "vovnet": "ese_vovnet19b_slim_dw",
    "xception": "xception41",
    "xcit": "xcit_nano_12_p16_224",
}
# These are built for one size of image, with these settings.
SIZED = {
    "botnet": ("botnet26t_256", 64, {}),
    "halonet": ("halonet26t", 256, {}),
    "lambda_resnet": ("lambda_resnet26t", 64, {}),
    "cait": ("cait_xxs24_224", 32, {"depth": 1}),
    "coat": ("coat_lite_tiny", 64, {}),
    "coatnet": ("coatnet_nano_rw_224", 64, {}),
    "convit": ("convit_tiny", 64, {"depth": 2, "local_up_to_layer": 1}),
    "crossvit": ("crossvit_tiny_240", 240, {"depth": [[1, 1, 0]]}),
    "deit": ("deit_tiny_distilled_patch16_224", 32, {"depth": 1}),
    "efficientformer": ("efficientformer_l1", 224, {}),
    "efficientformer_v2": ("efficientformerv2_s0", 64, {}),
    "eva02": ("eva02_tiny_patch14_224", 42, {"depth": 1, "dynamic_img_size": True}),
    "gmlp": ("gmlp_ti16_224", 64, {}),
    "hiera": ("hiera_tiny_224", 64, {}),
    "levit": ("levit_128s", 64, {}),
    "mixer": ("mixer_s16_224", 64, {}),
    "nest": ("nest_tiny", 64, {}),
    "pit": ("pit_ti_224", 64, {}),
    "resmlp": ("resmlp_12_224", 64, {}),
    "samvit": ("samvit_base_patch16_224", 96, {"depth": 3, "embed_dim": 48, "window_size": 4}),
    "tnt": ("tnt_s_patch16_224", 32, {"depth": 1}),
    "visformer": ("visformer_tiny", 64, {}),
    "vit_relpos": ("vit_relpos_small_patch16_224", 64, {"depth": 1}),
    "volo": ("volo_d1_224", 64, {}),
}

# Symbolic heights and widths make an export several times slower, so the rest vary only in batch.
ANY_SIZE = {"convmixer", "convnextv2", "cpubone", "cspnet", "cspnext", "davit", "edgenext", "eva02"}
ANY_SIZE |= {"fasternet", "lcnet", "mixnet", "mobilevit", "resnetblur", "bit", "pvt_v2", "sknet"}


def build(family, member, height=64, width=96, **settings):
    model = drop_repeats(timm.create_model(member, num_classes=10, **settings))
    sizes = {"batch": 2, "height": height, "width": width}
    fixed = frozenset(() if family in ANY_SIZE else ("height", "width"))
    return Subject(Flat(model), {"image": IMAGE}, sizes, fixed)


MODELS = {
    **{family: partial(build, family, member) for family, member in CONVOLUTIONAL.items()},
    **{
        family: partial(build, family, member, side, side, img_size=side, **settings)
        for family, (member, side, settings) in SIZED.items()
    },
}
