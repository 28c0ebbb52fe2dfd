"""`ampcheck init`: writes a commented model module to start from."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from ampcheck.errors import InputError

TEMPLATE = '''\
"""A model module for ampcheck. Replace the model, data and loss with your own."""

import torch
from torch import nn

# Optional. These settings override the ini file, and the command line overrides them.
AMPCHECK = {
    "steps": 30,  # the number of steps that are compared with FP32
    # "profiles": ["t4", "a100"],  # `ampcheck profiles` lists them
    # "modes": ["fp16", "bf16"],
    # "batch_size": 4096,  # memory and speed are estimated at this size
    # "max_memory_mib": 14_000,
}


def make_model():
    """Returns a new model. ampcheck sets the seed first, and moves the model to the device."""
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))


def make_data():
    """Returns the batches, as a list, a DataLoader or a generator. They are repeated if needed.

    Use real data if you can, since overflow depends on the values. Small batches will do.
    """
    inputs = torch.randn(16, 64, 32)
    return [(batch, batch[:, :8].argmax(1)) for batch in inputs]


def compute_loss(model, batch):
    """Returns the scalar loss. ampcheck wraps it in the standard mixed-precision step."""
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


def make_optimizer(model):
    """Optional. The default is AdamW."""
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


# To check your own step, write it as you would for a GPU. It overrides compute_loss.
#
# def train_step(model, batch, optimizer, scaler):
#     optimizer.zero_grad()
#     with torch.autocast("cuda"):
#         loss = compute_loss(model, batch)
#     scaler.scale(loss).backward()
#     scaler.unscale_(optimizer)
#     nn.utils.clip_grad_norm_(model.parameters(), 1.0)
#     scaler.step(optimizer)
#     scaler.update()
#     return loss
'''


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("init", help="write a commented model module to start from")
    parser.add_argument("path", nargs="?", type=Path, default=Path("amp_model.py"))
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    path: Path = options.path
    if path.suffix != ".py":
        raise InputError(f"A model module's file name must end in .py, and {path} does not.")
    if path.exists() and not options.force:
        raise InputError(f"{path} exists. Choose another name, or replace it with --force.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(TEMPLATE, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {path}. Check it with: pytest --ampcheck {shlex.quote(str(path))}")
    return 0
