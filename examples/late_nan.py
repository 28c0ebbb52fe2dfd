"""A script whose loss turns NaN at step 300 in float16. docs/nan.md mends it.

ampcheck record --out box examples/late_nan.py
"""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x):
        queries, keys, values = self.project(x).chunk(3, -1)
        scores = queries @ keys.mT
        return (scores / x.shape[-1] ** 0.5).softmax(-1) @ values


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(16, 32), Attention(32), nn.Linear(32, 16)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
scaler = torch.amp.GradScaler(device)

for step in range(320):
    x = torch.randn(8, 16, 16, device=device)
    if step == 300:
        x[0] *= 500  # One record in other units, as real data has.
    with torch.autocast(device, torch.float16):
        loss = nn.functional.mse_loss(model(x), x)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
