"""A schedule's end is found from its scheduler alone."""

import pytest
import torch
from torch.optim import lr_scheduler as schedules

from ampcheck.run.late import forecast as module

SCHEDULES = {
    "cosine": (lambda o: schedules.CosineAnnealingLR(o, 400), 400),
    "linear to zero": (lambda o: schedules.LambdaLR(o, lambda i: max(0, 1 - i / 500)), 500),
    "one cycle": (lambda o: schedules.OneCycleLR(o, 1.0, total_steps=300), 300),
    "milestones": (lambda o: schedules.MultiStepLR(o, [200, 400]), 480),
    "without an end": (lambda o: schedules.LambdaLR(o, lambda i: min(i / 50, 50 / (i + 1))), 50),
    "warm-up, then cosine": (
        lambda o: schedules.SequentialLR(
            o, [schedules.LinearLR(o, 0.1, 1, 100), schedules.CosineAnnealingLR(o, 300)], [100]
        ),
        400,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_forecast_ends_with_the_schedule(monkeypatch, name):
    monkeypatch.setattr(module, "_MOST_ADVANCES", 3000)
    make, length = SCHEDULES[name]
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
    scheduler = make(optimizer)
    for _ in range(10):
        scheduler.step()
    assert 10 + len(module.forecast([optimizer], 10, None).rates) == pytest.approx(length, abs=3)
