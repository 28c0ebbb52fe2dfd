"""A job with any mix of state computes the same bits under the recorder as without it."""

import contextlib
import random
from collections import Counter, deque

import numpy
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

import ampcheck

CALLS = Counter()
"""Global, so that a call of a copy counts too."""


class Momentum(nn.Module):
    """Assigns `.data`, as MoCo's key encoder does."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x):
        self.key.weight.data = 0.9 * self.key.weight.data + 0.1 * self.query.weight.data
        return self.query(x) + self.key(x)


class Decay(nn.Linear):
    """Writes into its weight."""

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        self.weight.data.mul_(0.99)
        return super().forward(x)


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(5, 8))
        self.pointer, self.recent = 0, deque(maxlen=3)

    def forward(self, x):
        self.rows[self.pointer % 5] = x.detach().nan_to_num().clamp(-1, 1).mean(0)
        self.pointer += 1
        self.recent.append(self.rows.mean())
        return x + sum(self.recent)


class Store:
    __slots__ = ("keys",)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.store = Store()
        self.store.keys = {"layer": []}

    def forward(self, x):
        self.store.keys["layer"].append(x.detach().nan_to_num().clamp(-1, 1).mean())
        return x + torch.stack(self.store.keys["layer"]).mean()


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.numpys, self.torchs = numpy.random.default_rng(0), torch.Generator().manual_seed(0)

    def forward(self, x):
        drawn = self.numpys.random() + numpy.random.rand() + random.random()
        return x + 0.1 * (drawn + torch.rand(8, generator=self.torchs) + torch.rand(8))


class Hooked(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.seen = seen = []
        self.register_forward_hook(lambda _, x, y: seen.append(y.detach().sum()))
        self.weight.register_hook(lambda gradient: seen.append(gradient.sum()))


class Counted(nn.Linear):
    def forward(self, x):
        CALLS["forward"] += 1
        return super().forward(x)


def batch_norm():
    return nn.BatchNorm1d(8)


def spectral_norm():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))


KINDS = [Momentum, Decay, Queue, Cache, Noise, Hooked, batch_norm, spectral_norm]


def state_of(module):
    names = ("pointer", "seen")
    found = [getattr(module, name) for name in names if hasattr(module, name)]
    if isinstance(module, Queue):
        found += module.recent
    if isinstance(module, Cache):
        found += module.store.keys["layer"]
    if isinstance(module, Noise):
        found += [module.numpys.random(), module.torchs.get_state()]
    return found


def train(kinds, first_scale, loud_step, passes, recording):
    """Returns everything that the job has computed, and how many of its updates were skipped."""
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0), CALLS.clear()
    model = nn.Sequential(Counted(8, 8), *(kind() for kind in kinds), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    scaler, losses, skips = torch.amp.GradScaler("cpu", first_scale), [], 0
    with recording:
        for step in range(10):
            optimizer.zero_grad()
            for _ in range(passes):
                x = torch.randn(4, 8) * (1e6 if step == loud_step else 1)
                with torch.autocast("cpu", torch.float16):
                    loss = (model(x).float() - 1).square().mean()
                scaler.scale(loss).backward()
                losses.append(loss.detach())
            before = scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            skips += scaler.get_scale() < before
    generators = random.random(), numpy.random.rand(), torch.get_rng_state()
    gradients = [each.grad for each in model.parameters()]
    own = [state_of(each) for each in model]
    moments = optimizer.state_dict()["state"]
    return tree_leaves([losses, model.state_dict(), gradients, moments, own, generators]), skips


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=4),
    first_scale=st.sampled_from([2.0**4, 2.0**21]),
    loud_step=st.sampled_from([None, None, 0, 7]),
    passes=st.integers(1, 2),
)
def test_no_bit_changes_and_a_healthy_job_runs_no_code_twice(
    tmp_path_factory, capsys, kinds, first_scale, loud_step, passes
):
    job = kinds, first_scale, loud_step, passes
    plain, skips = train(*job, contextlib.nullcontext())
    recorder = ampcheck.record(tmp_path_factory.mktemp("box"))
    recorded, _ = train(*job, recorder)

    torch.testing.assert_close(recorded, plain, rtol=0, atol=0, equal_nan=True)
    assert "switched itself off" not in capsys.readouterr().err
    assert skips or first_scale == 2.0**4
    assert len(recorder.findings) == (loud_step is not None)
    if loud_step is None:
        assert CALLS["forward"] == 10 * passes
