"""The `long_run` check of a model module. tests/drivers/script/test_long_run.py has scripts."""

import gc
import weakref

import pytest
import torch
from checking import complaints, examine, marked_lines, write_model
from torch.nn.functional import cross_entropy

import ampcheck

DECAYING = """
def make_model(make=make_model):
    return make() if FIXED else make().bfloat16()  # fault

def make_optimizer(model):
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-2, alpha=0.9)
    milestones = [AMPCHECK["total_steps"] // 2]
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones, 1e-3)
"""
AVERAGE = """
def make_optimizer(model):
    dtype = torch.float32 if FIXED else torch.bfloat16
    average = model[0].weight.detach().to(dtype, copy=True)
    return torch.optim.AdamW(model.parameters(), 1e-2), average, []

def train_step(model, batch, parts, scaler):
    optimizer, average, steps = parts
    steps.append(None)
    loss = finish(forward(model, batch), optimizer, scaler)
    average.lerp_(model[0].weight.detach().to(average), 0.5 if len(steps) < 99 else 1e-3)  # fault
    return loss
"""
LATE_BATCH = """
def make_data():
    for step in range(300):
        x = torch.randn(32, 16) * (3e5 if step == 217 and not FIXED else 1)
        yield x, x[:, :4].argmax(1)

def compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])  # fault
"""


def write(folder, changes, steps, fixed=False):
    return write_model(folder, f'AMPCHECK = {{"total_steps": {steps}}}\n{changes}', fixed)


def long_run(path, mode="bf16", **settings):
    settings = {"steps": 6, "budget": 10} | settings
    return examine(path, mode, checks=["long_run"], **settings)["long_run"]


@pytest.mark.parametrize(
    ("changes", "steps", "mode", "code", "told"),
    [
        (DECAYING, 400, "bf16", "lost-updates", "step 339, which is 1e-05"),
        (DECAYING, 120_000, "bf16", "lost-updates", "step 101,99"),
        (AVERAGE, 300, "bf16", "lost-updates", "Counting from step"),
        (LATE_BATCH, 300, "fp16", "forward-overflow", "Counting from step 21"),
    ],
    ids=["schedule", "schedule out of reach", "counter", "batch"],
)
def test_a_fault_shows_only_late(tmp_path, changes, steps, mode, code, told):
    path = write(tmp_path, changes, steps)
    assert complaints(examine(path, mode, checks=["runs", "parity", "gradients"], steps=6)) == {}
    verdict = long_run(path, mode)
    assert verdict.outcome == "failed" and told in verdict.reason
    assert verdict.findings[0].code == code and verdict.findings[0].line in marked_lines(path)
    assert long_run(write(tmp_path, changes, steps, fixed=True), mode).outcome == "passed"


@pytest.mark.parametrize(("large_model", "most_left"), [(100, 0), (1_500, 2)])
def test_the_models_of_finished_runs_do_not_pile_up(monkeypatch, large_model, most_left):
    monkeypatch.setattr("ampcheck.drivers.module.LARGE_MODEL", large_model)
    alive, left = weakref.WeakSet(), []

    def make_optimizer(model):
        left.append(len(alive))
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.itself = optimizer  # Only the garbage collector can free it.
        alive.add(optimizer)
        return optimizer

    case = ampcheck.Case(
        name="linear",
        make_model=lambda: torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.BatchNorm1d(16)),
        make_optimizer=make_optimizer,
        make_data=lambda: list(torch.randn(4, 64, 32)),
        compute_loss=lambda model, batch: cross_entropy(model(batch), batch[:, :16].argmax(1)),
    )
    settings = {"steps": 4, "total_steps": 200, "checks": ["long_run"]}
    gc.disable()
    try:
        result = ampcheck.check(case, profiles=["a100"], modes=["bf16"], **settings)
    finally:
        gc.enable()
    assert result.passed and len(left) > 4
    # The frames of torch's lazy imports can keep the very first model for a while.
    assert max(left) <= most_left + 1
    gc.collect()
    assert not alive


def test_an_accepted_fault_passes(tmp_path):
    verdict = long_run(write(tmp_path, DECAYING, 400), ignore={"lost-updates": "known"})
    assert verdict.outcome == "passed" and verdict.findings[0].accepted


def test_the_last_steps_of_a_schedule_may_move_nothing(tmp_path):
    changes = DECAYING.replace('"] // 2]', '"] - 12]')
    assert long_run(write(tmp_path, changes, 400)).outcome == "passed"


def test_a_few_batches_are_not_trained_on_over_and_over_and_the_summary_says_so(tmp_path):
    path = write(tmp_path, "", 2000)
    report = ampcheck.check(path, profiles="a100", modes="fp16", steps=8, checks="long_run")
    names = "loss_error", "gradient_error", "update_error"
    errors = dict.fromkeys(names, pytest.approx(0, abs=0.01))
    assert report.passed and report.results[0].metrics["gradient_error"] > 0
    assert report.results[0].metrics == {"steps": 2000, "trained_steps": 8, **errors}
    assert "of all 2,000 steps, 8 were trained and 1,992 skipped" in " ".join(str(report).split())


def test_a_sum_that_will_stall_is_a_warning_even_without_a_length(tmp_path):
    changes = """
    TOTAL = [0]

    def train_step(model, batch, optimizer, scaler):
        loss = finish(forward(model, batch), optimizer, scaler)
        TOTAL[0] = TOTAL[0] + (loss.detach() if FIXED else loss.detach().bfloat16())  # fault
        return loss
    """
    path = write_model(tmp_path, changes)
    (warning,) = examine(path, "bf16", checks=["runs"])["runs"].findings
    assert warning.code == "low-headroom" and warning.line in marked_lines(path)
    assert "stops growing at about step 256" in warning.message
    path = write_model(tmp_path, changes, fixed=True)
    assert not examine(path, "bf16", checks=["runs"])["runs"].findings


def test_an_average_of_a_weight_that_wanders_on_noise_is_no_fault(tmp_path):
    changes = """
    def make_model():
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        return nn.Sequential(nn.Unflatten(0, (4, 8)), layer, nn.Flatten(0, 1), nn.Linear(16, 4))

    def make_optimizer(model):
        average = [p.detach().clone() for p in model.parameters()]
        return torch.optim.AdamW(model.parameters(), 1e-5), average

    def train_step(model, batch, parts, scaler):
        loss = finish(forward(model, batch), parts[0], scaler)
        torch._foreach_lerp_(parts[1], [p.detach() for p in model.parameters()], 1e-3)
        return loss
    """
    assert complaints(examine(write_model(tmp_path, changes), "bf16", checks=["parity"])) == {}
