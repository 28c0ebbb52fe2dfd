"""style_broken.py with its fix: the inputs of the product are divided, not its result.

pytest --ampcheck examples/style_fixed.py
"""

from style_broken import Style, compute_loss, make_data  # noqa: F401
from torch import nn


class Gram(nn.Module):
    def forward(self, features):
        features = features.flatten(2) / features[0].numel() ** 0.5
        return features @ features.mT


def make_model():
    return Style(Gram())
