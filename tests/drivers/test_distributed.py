"""Real ranks, in real processes, over gloo."""

from dataclasses import replace

import pytest
from checking import (
    assert_quiet,
    by_check,
    marked_lines,
    write_model,
)
from processes import assert_all_ended

import ampcheck
from ampcheck.cases.settings import make_settings
from ampcheck.cases.source import ModuleSource
from ampcheck.drivers.runner import Runner
from ampcheck.errors import InputError
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import FP32, SCALED_FP32, find_mode
from ampcheck.run.plan import Overflow, Plan

# One module holds every step, so that the tests share the seconds that a server takes to start.
STEPS = """
import os
import time
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist

HERE = Path(__file__).parent
calls = 0


def textbook(model, batch, optimizer, scaler):
    return finish(forward(model, batch), optimizer, scaler)


def past_the_wrapper(model, batch, optimizer, scaler):
    return finish(forward(model if FIXED else model.module, batch), optimizer, scaler)


def accumulation(model, batch, optimizer, scaler):
    global calls
    calls += 1
    is_last = calls % 2 == 0
    with nullcontext() if is_last and FIXED else model.no_sync():
        loss = forward(model, batch)
        scaler.scale(loss).backward()
    if is_last:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return loss


def averaging_by_hand(model, batch, optimizer, scaler):
    optimizer.zero_grad()
    loss = forward(model.module, batch)
    scaler.scale(loss).backward()
    if not FIXED:
        scaler.unscale_(optimizer)  # Each rank now knows only of its own overflow.
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    scaler.step(optimizer)
    scaler.update()
    return loss


def collective_after_skip(model, batch, optimizer, scaler):
    scale = scaler.get_scale()
    loss = textbook(model, batch, optimizer, scaler)
    if scaler.get_scale() < scale and (FIXED or dist.get_rank() == 0):
        dist.barrier()  # fault
    return loss


def on_the_second_step_of_rank_1(action):
    def step(model, batch, optimizer, scaler):
        global calls
        calls += 1
        if calls == 2 and dist.get_rank() == 1:
            action()
        return textbook(model, batch, optimizer, scaler)

    return step


def sleep():
    time.sleep(600)  # fault


hangs = on_the_second_step_of_rank_1(sleep)
dies = on_the_second_step_of_rank_1(lambda: os.kill(os.getpid(), 9))
raises = on_the_second_step_of_rank_1(lambda: 1 / 0)


def train_step(*arguments):
    global FIXED
    (HERE / f"{os.getpid()}.pid").touch()
    (HERE / f"{os.getppid()}.server").touch()
    name, _, fixed = (HERE / "choice").read_text().partition(" ")
    FIXED = bool(fixed)
    return globals()[name](*arguments)
"""
SETTINGS = {"world_size": 2, "steps": 6}
HANG_SECONDS = 4


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("ranks"), STEPS)


@pytest.fixture(scope="module")
def runner(path):
    runner = Runner(ModuleSource(path=path), make_settings(**SETTINGS), lambda text: None)
    yield runner
    runner.close()
    assert_all_ended(path.parent, "*.server")


@pytest.fixture
def examine(path, runner, monkeypatch):
    monkeypatch.setattr("ampcheck.drivers.runner._executor", lambda *_: runner.executor)
    monkeypatch.setattr(runner.executor, "close", lambda: None)

    def examine(step, *checks, timeout=300):
        monkeypatch.setattr(runner.executor._patience, "timeout", timeout)
        (path.parent / "choice").write_text(step)
        report = ampcheck.check(path, profiles="a100", modes="fp16", checks=checks, **SETTINGS)
        assert_all_ended(path.parent)
        return by_check(report)

    return examine


def run_of(runner, path, plan):
    (path.parent / "choice").write_text("textbook")
    return runner.executor.run(find_profile("t4"), plan, lambda step: None, None)


def test_an_overflow_on_one_rank_is_skipped_by_all(runner, path):
    overflow = Overflow(step=1, parameter="0.weight", rank=1)
    first = run_of(runner, path, Plan(mode=SCALED_FP32, steps=3, overflows=(overflow,)))
    (second,) = first.other_ranks
    assert [[u.step for u in run.skipped] for run in (first, second)] == [[1], [1]]
    assert first.final_scale == second.final_scale == 2.0**15
    assert first.weights == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert all(first.end[name].equal(second.end[name]) for name in first.weights)
    assert not first.end["0.weight"].equal(first.start["0.weight"])
    assert set(first.losses).isdisjoint(second.losses), "each rank has batches of its own"


def test_the_textbook_step_passes_every_numeric_check(examine):
    assert_quiet(examine("textbook", "runs", "parity", "gradients", "scaler"))


@pytest.mark.parametrize(
    "step, code",
    [
        ("past_the_wrapper", "ranks-diverge"),
        ("accumulation", "ranks-diverge"),
        ("averaging_by_hand", "overflow-not-skipped"),
        ("collective_after_skip", "rank-failed"),
    ],
)
@pytest.mark.slow
def test_a_mistake_fails_and_its_repair_passes(examine, path, step, code):
    verdict = examine(step, "scaler", timeout=HANG_SECONDS if code == "rank-failed" else 300)[
        "scaler"
    ]
    assert verdict.outcome == "failed", verdict.reason
    assert (verdict.findings[0].code, verdict.findings[0].file) == (code, str(path))
    repaired = examine(f"{step} fixed", "scaler")["scaler"]
    assert repaired.outcome == "passed", (repaired.reason, repaired.findings)


def test_a_rank_that_hangs_is_found_and_ended(examine, path):
    verdict = examine("hangs", "runs", timeout=HANG_SECONDS)["runs"]
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "rank-failed")
    assert "at step 1" in verdict.reason and f"{HANG_SECONDS} s" in verdict.reason
    assert any(f"rank 1 is at model.py:{line}" in verdict.reason for line in marked_lines(path))


def test_a_rank_that_dies_is_named(examine):
    verdict = examine("dies", "runs")["runs"]
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "rank-failed")
    assert "Rank 1 was ended by signal 9" in verdict.reason


def test_what_one_rank_raises_is_told_and_not_its_echo_on_the_others(examine):
    verdict = examine("raises", "runs")["runs"]
    assert verdict.outcome == "error"
    assert "ZeroDivisionError on rank 1" in verdict.reason


def test_each_network_of_a_container_is_wrapped_by_itself(runner, path):
    container = """
def make_model():
    return nn.ModuleDict({"body": nn.Linear(16, 8), "head": nn.Linear(8, 4)})

def compute_loss(model, batch):
    return F.cross_entropy(model["head"](model["body"](batch[0])), batch[1])
"""
    write_model(path.parent, STEPS + container)
    try:
        run = run_of(runner, path, Plan(mode=FP32, steps=2))
    finally:
        write_model(path.parent, STEPS)
    assert run.weights == ["body.weight", "body.bias", "head.weight", "head.bias"]
    assert all(run.end[name].equal(run.other_ranks[0].end[name]) for name in run.weights)


def test_real_gpus_must_be_as_many_as_ranks(runner, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    real = replace(find_profile("t4"), real=True)
    with pytest.raises(InputError, match="NCCL needs a GPU for each rank"):
        runner.run(real, Plan(mode=FP32, steps=1), "")


@pytest.mark.slow
def test_ranks_on_the_cpu_and_without_fork(tmp_path, monkeypatch):
    monkeypatch.setattr("ampcheck.drivers.processes.launcher.CAN_FORK", False)
    source = ModuleSource(path=write_model(tmp_path))
    runner = Runner(source, make_settings(world_size=2), lambda text: None)
    run = runner.run(find_profile("cpu"), Plan(mode=find_mode("bf16"), steps=2), "")
    runner.close()
    assert (run.crash, run.dtypes, len(run.losses)) == (None, {"bfloat16"}, 2)
    assert run.end["2.bias"].equal(run.other_ranks[0].end["2.bias"])
