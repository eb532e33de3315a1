"""Classifiers, video models, segmenters, detectors and optical flow from torchvision."""

from functools import partial

import torch
from torch import nn
from torchvision import models
from torchvision.models import detection, segmentation, video
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

from benchmarks.trial.subject import IMAGE, Flat, Input, Subject
from benchmarks.trial.weights import drop_repeats

SIZES = {"batch": 2, "height": 64, "width": 96}


def on_images(factory, *arguments, sizes=SIZES, **settings):
    return Subject(Flat(drop_repeats(factory(*arguments, **settings))), {"image": IMAGE}, sizes)


def on_clips(factory, side=32, **settings):
    clip = Input(("batch", 3, "frames", "height", "width"))
    sizes = {"batch": 2, "frames": 8, "height": side, "width": side}
    return Subject(Flat(drop_repeats(factory(num_classes=10, **settings))), {"clip": clip}, sizes)


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
    layers.out_channels = 32
    return layers


def segmenter(factory, head):
    features = models._utils.IntermediateLayerGetter(backbone(), {"3": "out"})
    return factory(features, head(32, 5))


def lraspp():
    features = models._utils.IntermediateLayerGetter(backbone(), {"1": "low", "3": "high"})
    return segmentation.LRASPP(features, 16, 32, 5)


def detector(factory):
    """Detectors take a list of images, and the usual export is of a list of one."""
    image = Input((3, "height", "width"), torch.rand)
    model = Flat(factory(), lambda model, image: model([image]))
    return Subject(model, {"image": image}, {"height": 64, "width": 96})


def one_stage(factory, ratios):
    anchors = AnchorGenerator(((16,),), (ratios,))
    sizes = {"min_size": 64, "max_size": 128, "detections_per_img": 10, "topk_candidates": 50}
    return factory(backbone(), 3, anchor_generator=anchors, score_thresh=0.005, **sizes)


def two_stage(factory, part):
    return factory(
        backbone(),
        2,
        min_size=64,
        max_size=128,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
        rpn_post_nms_top_n_test=10,
        box_detections_per_img=3,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        **{f"{part}_roi_pool": MultiScaleRoIAlign(["0"], 4, 2)},
    )


def ssd():
    features = backbone()
    features.out_channels = [32]
    anchors = DefaultBoxGenerator([[2]], scales=[0.2, 0.5])
    return detection.ssd.SSD(features, anchors, (64, 64), 3, detections_per_img=10)


def raft():
    def last_flow(model, first, second):
        return model(first, second, num_flow_updates=1)[-1]

    model = Flat(drop_repeats(models.optical_flow.raft_small()), last_flow)
    return Subject(model, {"first": IMAGE, "second": IMAGE}, {**SIZES, "height": 128, "width": 160})


def alexnet():
    model = models.alexnet()
    model.classifier = nn.Linear(256 * 6 * 6, 10)
    return model


def vgg():
    model = models.vgg11_bn(num_classes=10, init_weights=False)
    model.classifier = nn.Linear(512 * 7 * 7, 10)
    return model


MODELS = {
    "alexnet": partial(on_images, alexnet),
    "vgg": partial(on_images, vgg),
    "squeezenet": partial(on_images, models.squeezenet1_1, num_classes=10),
    "shufflenet": partial(on_images, models.shufflenet_v2_x0_5, num_classes=10),
    "mnasnet": partial(on_images, models.mnasnet0_5, num_classes=10),
    "googlenet": partial(on_images, models.GoogLeNet, 10, aux_logits=False, init_weights=False),
    "densenet": partial(on_images, models.DenseNet, 8, (2, 2), 16, num_classes=10),
    "mobilenet_v3": partial(on_images, models.mobilenet_v3_small, num_classes=10),
    "efficientnet": partial(on_images, models.efficientnet_b0, num_classes=10),
    "swin_v2": partial(
        on_images,
        models.SwinTransformer,
        *([4, 4], 16, [2], [2], [4, 4]),
        num_classes=10,
        block=models.swin_transformer.SwinTransformerBlockV2,
    ),
    "maxvit": partial(
        on_images,
        models.MaxVit,
        *((32, 32), 16, 4, [16], [1], 8, 0.0),
        num_classes=10,
        sizes={"batch": 2, "height": 32, "width": 32},
    ),
    "r2plus1d": partial(on_clips, video.r2plus1d_18),
    "mc3": partial(on_clips, video.mc3_18),
    "swin3d": partial(
        on_clips,
        video.SwinTransformer3d,
        patch_size=[2, 4, 4],
        embed_dim=16,
        depths=[2],
        num_heads=[2],
        window_size=[2, 4, 4],
    ),
    "mvit_video": partial(
        on_clips,
        video.MViT,
        spatial_size=(32, 32),
        temporal_size=8,
        block_setting=[video.mvit.MSBlockConfig(2, 16, 16, [3] * 3, [3] * 3, [1] * 3, [1, 2, 2])]
        * 2,
        residual_pool=True,
        residual_with_cls_embed=False,
        rel_pos_embed=True,
        proj_after_attn=True,
    ),
    "fcn": partial(on_images, segmenter, segmentation.FCN, segmentation.fcn.FCNHead),
    "deeplabv3": partial(
        on_images, segmenter, segmentation.DeepLabV3, segmentation.deeplabv3.DeepLabHead
    ),
    "lraspp": partial(on_images, lraspp),
    "retinanet": partial(detector, partial(one_stage, detection.RetinaNet, (0.5, 1.0))),
    "fcos": partial(detector, partial(one_stage, detection.FCOS, (1.0,))),
    "ssd": partial(detector, ssd),
    "mask_rcnn": partial(detector, partial(two_stage, detection.MaskRCNN, "mask")),
    "keypoint_rcnn": partial(detector, partial(two_stage, detection.KeypointRCNN, "keypoint")),
    "raft": raft,
}
