"""A convolutional network whose step makes a new scaler each time. Its loss curve looks healthy.

pytest --ampcheck examples/rebuilt_scaler.py --ampcheck-html report.html
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

AMPCHECK = {"profiles": "gtx1080ti,t4,a100,h100", "modes": "fp16", "batch_size": 4096}


def make_model():
    layers = nn.Sequential()
    for name, inputs, outputs in ("stem", 1, 64), ("middle", 64, 128), ("top", 128, 128):
        layers.add_module(name, nn.Conv2d(inputs, outputs, 3, padding=1))
        layers.add_module(f"{name}_relu", nn.ReLU())
    layers.add_module("flatten", nn.Flatten())
    layers.add_module("head", nn.Linear(128 * 8 * 8, 10))
    return layers


def make_data():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    return list(zip(images.split(32), torch.tensor(digits.target).split(32), strict=True))


def train_step(model, batch, optimizer, scaler):
    scaler = torch.amp.GradScaler("cuda")
    images, labels = batch
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = F.cross_entropy(model(images), labels)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss
