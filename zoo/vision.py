"""Image models from timm and torchvision, small and with random weights."""

import timm
import torch
from serving import classified
from torch.nn import functional as F
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from ampcheck import Case

AMPCHECK = {"steps": 12, "batch_size": 80, "total_steps": 50_000}
CLASSES = 8


def pictures(size):
    """Each class has a pattern of its own, under noise."""
    patterns = torch.randn(CLASSES, 3, size, size)
    while True:
        labels = torch.randint(CLASSES, (8,))
        yield patterns[labels] + torch.randn(8, 3, size, size), labels


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def classifier(name, make_model, size=32):
    return Case(
        name=name,
        make_model=make_model,
        make_data=lambda: pictures(size),
        compute_loss=classify,
        compute_outputs=lambda model, batch: classified(model, batch[0]),
    )


def from_timm(name, size=32, **options):
    return classifier(name, lambda: timm.create_model(name, num_classes=CLASSES, **options), size)


def from_torchvision(name, size=64, **options):
    return classifier(name, lambda: models.get_model(name, num_classes=CLASSES, **options), size)


def scenes():
    while True:
        images, targets = torch.rand(2, 3, 64, 64), []
        for image in images:
            x, y = torch.randint(4, 30, (2,)).tolist()
            image[:, y : y + 24, x : x + 24] += 1
            box = torch.tensor([[x, y, x + 24.0, y + 24]])
            targets.append({"boxes": box, "labels": torch.tensor([1])})
        yield list(images), targets


def backbone():
    features = models.squeezenet1_1().features[:5]
    features.out_channels = 128
    return features


def detections(model, batch):
    return model.eval()(batch[0])


def detector(name, make_model):
    def compute_loss(model, batch):
        return sum(model(*batch).values())

    return Case(
        name=name,
        make_model=make_model,
        make_data=scenes,
        compute_loss=compute_loss,
        compute_outputs=detections,
        AMPCHECK={"batch_size": 20},
    )


SCENE = {"num_classes": 2, "min_size": 64, "max_size": 64}
ANCHORS = ((24,),), ((1.0,),)
CASES = [
    from_timm("test_resnet"),
    from_timm("test_efficientnet", 64),
    from_timm("test_convnext"),
    from_timm("test_nfnet"),
    from_timm("test_vit", img_size=32),
    from_timm("test_byobnet", 64),
    classifier("mlp_mixer", lambda: timm.models.MlpMixer(CLASSES, 32, 3, 8, 2, 64)),
    from_timm(
        "swin_tiny_patch4_window7_224", img_size=32, depths=(2, 2), num_heads=(3, 6), window_size=4
    ),
    from_torchvision("mobilenet_v3_small"),
    from_torchvision("shufflenet_v2_x0_5"),
    from_torchvision("squeezenet1_1"),
    classifier("densenet", lambda: models.DenseNet(12, (2, 2, 2), 24, num_classes=CLASSES)),
    detector(
        "faster_rcnn",
        lambda: detection.FasterRCNN(
            backbone(),
            rpn_anchor_generator=AnchorGenerator(*ANCHORS),
            box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
            box_batch_size_per_image=16,
            **SCENE,
        ),
    ),
    detector(
        "retinanet",
        lambda: detection.RetinaNet(
            backbone(),
            anchor_generator=AnchorGenerator(*ANCHORS),
            score_thresh=0.0,  # Untrained, it would detect nothing.
            **SCENE,
        ),
    ),
]
