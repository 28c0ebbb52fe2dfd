"""What watching costs does not grow with the number of a model's tensors where it need not."""

from collections import Counter

import pytest
import torch
from checking import examine, write_model
from torch import nn

from ampcheck.hooks.patching import Patches
from ampcheck.run.watch import plain_updates
from ampcheck.run.watch.ops import OpRecorder

DEEP = """
    def make_model():
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range({depth})), nn.Linear(16, 4))

    def make_scaler():
        return torch.amp.GradScaler(init_scale=1.0)
"""
READS = ("item", "tolist", "cpu", "__float__", "__int__", "__bool__")


def counted(counts, name, original):
    def call(tensor, *args, **kwargs):
        counts[name] += 1
        return original(tensor, *args, **kwargs)

    return call


def test_the_reads_of_a_step_do_not_grow_with_the_depth(tmp_path, monkeypatch):
    counts = Counter()
    for name in READS:
        monkeypatch.setattr(torch.Tensor, name, counted(counts, name, getattr(torch.Tensor, name)))
    # Adam reads a step count for each tensor, which lives on the host.
    optimizer = "    make_optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.01)"

    def reads(depth, steps):
        counts.clear()
        path = write_model(tmp_path, DEEP.format(depth=depth) + optimizer)
        assert examine(path, checks=["runs"], steps=steps)["runs"].outcome == "passed"
        return counts.total()

    assert reads(12, 6) - reads(12, 3) == reads(2, 6) - reads(2, 3) > 0


@pytest.mark.parametrize(("mode", "is_watched"), [("bf16", False), ("bf16_true", True)])
def test_adams_ops_are_watched_only_on_16_bit_weights(tmp_path, monkeypatch, mode, is_watched):
    seen, run = set(), OpRecorder.run

    def noting(recorder, op, args, kwargs):
        seen.add(op)
        return run(recorder, op, args, kwargs)

    monkeypatch.setattr(OpRecorder, "run", noting)
    assert (
        examine(write_model(tmp_path), mode, checks=["runs"], steps=3)["runs"].outcome == "passed"
    )
    assert (torch.ops.aten.addcdiv_.default in seen) == is_watched


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"amsgrad": True}])
def test_an_unwatched_adam_gives_the_same_bits_as_torchs_own(options):
    def trained(is_installed):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(64, 64))
        optimizer = torch.optim.Adam([weight], 0.1, weight_decay=0.1, **options)
        with Patches() as patches:
            if is_installed:
                plain_updates.install(patches, lambda tensors: False)
            for _ in range(3):
                weight.grad = torch.randn(weight.shape)
                optimizer.step()
        return weight

    assert torch.equal(trained(True), trained(False))
