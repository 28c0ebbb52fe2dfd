"""Ctrl-C always stops a check, and leaves torch as it was."""

import signal
import subprocess
import sys
import time
import weakref
from contextlib import suppress

import pytest
import torch
from checking import write_model
from torch import nn

import ampcheck

QUICK = {"profiles": "t4", "modes": "fp16", "steps": 20, "checks": "runs"}


@pytest.fixture(autouse=True)
def usual_handler():
    """A process that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


class Finalised:
    def __del__(self):
        press()


def in_a_weakref_callback():
    weakref.finalize(nn.Identity(), press)


def under_a_bare_except():
    with suppress(BaseException):
        press()
        time.sleep(30)


def in_a_long_wait():
    press()
    with suppress(BaseException):
        time.sleep(30)
    time.sleep(30)


def check_that_calls(action, steps):
    def loss(model, batch):
        steps.append(len(steps))
        if len(steps) == 2:
            action()
        return model(batch).square().mean()

    return ampcheck.check(nn.Linear(8, 8), data=torch.randn(4, 8, 8), compute_loss=loss, **QUICK)


@pytest.mark.parametrize(
    "action", [press, Finalised, in_a_weakref_callback, under_a_bare_except, in_a_long_wait]
)
def test_ctrl_c_stops_the_check_at_that_step(action):
    steps, had_cuda, began = [], torch.cuda.is_available, time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        check_that_calls(action, steps)
    assert len(steps) == 2 and time.monotonic() - began < 25
    assert torch.cuda.is_available is had_cuda and torch._C._len_torch_dispatch_stack() == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_no_second_interrupt_follows_the_first():
    with pytest.raises(KeyboardInterrupt):
        check_that_calls(press, [])
    later = []
    signal.signal(signal.SIGINT, lambda *_: later.append("interrupt"))
    time.sleep(1.2)
    assert later == []


def test_a_handler_of_the_users_own_decides():
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append("pressed"))
    assert check_that_calls(press, []).passed and seen == ["pressed"]


@pytest.mark.parametrize("name", ["SIGINT", pytest.param("SIGTERM", marks=pytest.mark.slow)])
def test_pytest_stops_too(tmp_path, name):
    dropped = f"""
    import signal, weakref

    def compute_loss(model, batch):
        weakref.finalize(nn.Identity(), signal.raise_signal, signal.{name})
        return F.cross_entropy(model(batch[0]), batch[1])
    """
    options = [f"--ampcheck={write_model(tmp_path, dropped)}", "--ampcheck-profile=t4"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == pytest.ExitCode.INTERRUPTED, done.stdout
