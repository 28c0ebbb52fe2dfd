"""A style-transfer loss that trains in FP32 and overflows in fp16. style_fixed.py mends it.

pytest --ampcheck examples/style_broken.py
"""

import torch
from torch import nn


class Gram(nn.Module):
    def forward(self, features):
        features = features.flatten(2)
        return features @ features.mT / features[0].numel()


class Style(nn.Module):
    def __init__(self, gram):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
        self.gram = gram

    def forward(self, images):
        return self.gram(self.features(images))


def make_model():
    return Style(Gram())


def make_data():
    return [torch.rand(2, 3, 48, 48) * 64 for _ in range(4)]


def compute_loss(model, images):
    gram = model(images)
    return nn.functional.mse_loss(gram, torch.ones_like(gram))
