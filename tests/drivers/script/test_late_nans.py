"""Values that stop being finite late in a script's run, or behind its guard."""

import re

import pytest
import torch
from scripting import DATA, LOOP, SERVING, account

TRAINING = """
import math
scaler = torch.amp.GradScaler(init_scale=2.0**24)  # So that the first steps overflow as usual.

def forward(batch, number):
    with torch.autocast("cuda"):
        logits = model(batch[0].cuda())
        logits = logits.masked_fill(torch.eye(32, 4, device="cuda") > 1, -math.inf)
        spread = (logits * (0 if number == 12 else 1)).square().sum().sqrt()  # backward
        louder = logits * (1e7 if number == 17 else 1)  # forward
        return F.cross_entropy(louder, batch[1].cuda()) + 0.01 * spread

for number, batch in enumerate([*loader] * 3):
    optimizer.zero_grad()
    if (loss := forward(batch, number)).isfinite():
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


def line_of(script, mark):
    return next(n for n, line in enumerate(script.splitlines(), 1) if line.endswith(mark))


def test_one_run_names_what_the_scaler_and_a_guard_hide_and_no_routine_overflow(tmp_path):
    script = LOOP + TRAINING
    first, second = re.findall(r"error +(.*)", told := account(tmp_path, script))
    assert "skipped (steps 0, 1" in told
    assert first.startswith(
        f"not-finite train.py:{line_of(script, '# backward')}: At step 12, sqrt"
    )
    assert "in backward" in first and "FP32 gives the same" in first
    assert second.startswith(
        f"forward-overflow train.py:{line_of(script, '# forward')}: At step 17"
    )
    assert "FP32 would have held" in second


def test_a_checkpoint_is_looked_at_before_the_first_step(tmp_path):
    weights = {"0.bias": torch.full([32], 40_000.0), "3.bias": torch.full([4], torch.nan)}
    torch.save(weights, tmp_path / "late.pt")
    ending = """
model.load_state_dict(torch.load("late.pt"), strict=False)
bias = model[0].bias
moments = {"exp_avg": torch.zeros_like(bias), "exp_avg_sq": torch.full_like(bias, torch.inf)}
optimizer.state[bias] = {"step": torch.tensor(9.0), **moments}
step(next(iter(loader)))
print("trained", file=sys.stderr)
"""
    before = account(tmp_path, LOOP + ending).partition("trained")[0]
    assert "before the first step: 3.bias, the optimizer's exp_avg_sq of 0.bias" in before
    assert "0.bias (40,000 in float16)" in before


def test_one_run_of_a_served_model_names_its_overflow(tmp_path):
    told = account(tmp_path, DATA + SERVING)
    assert f"forward-overflow train.py:{line_of(DATA + SERVING, '# fault')} in 0: mul gave" in told


def test_a_loop_that_passes_over_a_nan_does_not_hide_it(project):
    project.write("""
        for number, (inputs, labels) in enumerate([*loader] * 3):
            inputs = inputs * (1e6 if number == 3 else 1)
            if not forward((inputs, labels)).isnan():
                step((inputs, labels))
    """)
    verdict = project.verdict("runs")
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "forward-overflow")


@pytest.mark.slow
def test_a_collapsed_scale_is_told_before_any_advice(tmp_path):
    ending = "scaler = torch.amp.GradScaler(init_scale=2.0**-20)\ntrain(epochs=1)"
    told = account(tmp_path, LOOP + ending)
    assert re.search(r"^  (error|warning|info) +(\S+)", told, re.M)[2] == "scale-collapse"
