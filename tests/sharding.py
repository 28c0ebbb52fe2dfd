"""One FSDP script, of which each test changes a few names before it calls `train()`."""

from checking import NUMERIC

IMPORTS = "import torch.distributed.fsdp\n"
SCRIPT = """\
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, ShardingStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional as F

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FIXED = False


def start():
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 33), nn.Linear(33, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)[:, 0]


def fsdp2(model, policy=MixedPrecisionPolicy(BF16, FP32), **options):
    for part in *model.blocks, model:
        fully_shard(part, mp_policy=policy, **options)  # fsdp2
    return model


def fsdp1(model, policy=MixedPrecision(BF16, FP32), **options):
    options |= {"device_id": torch.cuda.current_device(), "mixed_precision": policy}
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy([Block]), **options)  # fsdp1


def loss_of(model):
    x = torch.randn(32, 16, device="cuda")
    return F.mse_loss(model(x).float(), x[:, 0] * x[:, 1] + x[:, 2] + 1)


def accumulating(model, is_last):
    if isinstance(model, FSDP):
        return nullcontext() if is_last else model.no_sync()  # no_sync
    model.set_requires_gradient_sync(is_last)
    return nullcontext()


def train(model, scaler=None, passes=1, clips=False, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, **options)
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    for _ in range(100):
        for number in range(1, passes + 1):
            with accumulating(model, number == passes):
                scaler.scale(loss_of(model) / passes).backward()
        if clips:
            scaler.unscale_(optimizer)
            if isinstance(model, FSDP):
                model.clip_grad_norm_(1.0)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

"""
TIMESTEPS = """
class Timed(Network):
    def forward(self, time):
        angles = time.float()[:, None] * torch.linspace(0.1, 1, 16, device=time.device)
        return super().forward(angles.sin().to(self.head.weight.dtype))


def loss_of(model):
    time = torch.rand(32, device="cuda") * 1000
    return F.mse_loss(model(time).float(), time.sin())


start()
"""


def examine(project, text, mode="bf16", checks=NUMERIC, fixed=False, **settings):
    project.write(text, SCRIPT.replace("FIXED = False", f"FIXED = {fixed}"))
    return project.examine(checks, mode, **{"world_size": 2} | settings)


def line_of(project, mark):
    lines = project.source.path.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))
