"""A library's detector, whose number of boxes the picture decides."""

import pytest
import torch

from tests.mend.rewrites.test_rewrites import assert_right, fix
from tests.support import Function

detection = pytest.importorskip("torchvision.models.detection")
ops = pytest.importorskip("torchvision.ops")


@pytest.mark.slow
def test_faster_r_cnn_is_right_with_and_without_detections():
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 16, 8, 8, bias=False)
    backbone.out_channels = 16
    detector = detection.FasterRCNN(
        backbone,
        2,
        min_size=64,
        max_size=128,
        image_mean=[0] * 3,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
        rpn_post_nms_top_n_test=10,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 3, 2),
    ).eval()
    model = Function(lambda image: tuple(detector([image])[0].values())).eval()
    model.detector = detector.requires_grad_(False)
    pictures = [torch.rand(3, 64, 96), torch.rand(3, 64, 96), torch.zeros(3, 64, 96)]

    def best_score(picture):
        return float(model(picture)[2].max())

    if best_score(pictures[0]) < best_score(pictures[-1]):
        detector.roi_heads.box_predictor.cls_score.weight.neg_()
    detector.roi_heads.score_thresh = best_score(pictures[-1]) + 1e-3
    assert [len(model(each)[0]) > 0 for each in pictures] == [True, True, False]

    report = fix(model, (pictures[0],))

    assert report.ok, str(report)
    assert_right(model, [(each,) for each in pictures])
