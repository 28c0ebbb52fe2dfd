"""A small convolutional network on scikit-learn's handwritten digits. It is healthy.

pytest --ampcheck examples/digits.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn


def make_model():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(128, 10))


def make_data():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    dataset = torch.utils.data.TensorDataset(images, torch.tensor(digits.target))
    return torch.utils.data.DataLoader(dataset, batch_size=64, shuffle=True, drop_last=True)


def compute_loss(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)
