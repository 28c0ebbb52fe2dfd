"""`ampcheck.check` and the caller's state leave each other alone."""

import multiprocessing
import random
from contextlib import nullcontext, suppress

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Sampler

import ampcheck

QUICK = {"profiles": "t4", "modes": "fp16", "steps": 4, "checks": "runs"}
CPU = {"profiles": "cpu", "modes": "bf16"}
JITTER = random.Random(0)


class Masking(nn.Module):
    """Its training path overflows float16."""

    def forward(self, x):
        return x.masked_fill(x < 0, -1e9).softmax(-1) if self.training else x.softmax(-1)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))


@pytest.fixture
def data():
    return list(torch.randn(4, 32, 16, generator=torch.Generator().manual_seed(0)))


def loss(model, batch):
    return F.cross_entropy(model(batch), batch[:, :8].argmax(1))


def own_step(model, batch, optimizer, scaler):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        value = loss(model, batch)
    scaler.scale(value).backward()
    scaler.step(optimizer)
    scaler.update()
    return value


def test_a_model_in_eval_is_trained_in_train_mode_and_served_as_it_is(model, data):
    model.insert(2, Masking()).eval()
    report = ampcheck.check(model, data=data, compute_loss=loss, **QUICK)
    assert not report.passed and "trained in train() mode" in str(report)
    assert not any(module.training for module in model.modules())
    served = ampcheck.check(model, data=data, compute_outputs=lambda m, x: m(x), **QUICK)
    assert served.passed and served.notes == []


def test_a_model_that_is_trained_and_served_is_in_the_right_mode_for_each(model, data):
    seen = set()

    def noting(purpose, function):
        return lambda m, batch: seen.add((purpose, m[1].training)) or function(m, batch)

    functions = {
        "compute_loss": noting("loss", loss),
        "compute_outputs": noting("outputs", lambda m, x: m(x)),
    }
    ampcheck.check(model.eval(), data=data, **functions, **QUICK | {"checks": "runs, outputs"})
    assert seen == {("loss", True), ("outputs", False)}


def test_parts_in_eval_stay_so_and_are_named(model, data):
    model.insert(2, nn.Sequential(Masking()).eval())
    report = ampcheck.check(model, data=data, compute_loss=loss, **QUICK)
    assert report.passed
    for text in str(report), report._repr_html_():
        assert "Not checked: the training path of" in text and "stayed in eval()" in text


class Augmented(Dataset):
    def __init__(self):
        self.noise, self.legacy = numpy.random.default_rng(0), numpy.random.RandomState(0)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        scale = JITTER.random() + self.legacy.rand()
        return torch.from_numpy(self.noise.standard_normal(16, "float32")) * scale + index / 24


class ByEpoch(Sampler):
    def __init__(self):
        self.epoch, self.order = 0, list(range(24))

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.order)
        return iter(self.order)


def seeded():
    return torch.Generator().manual_seed(0)


LOADERS = {
    "own generator": lambda rows: DataLoader(rows, 8, shuffle=True, generator=seeded()),
    "batch sampler": lambda rows: DataLoader(
        rows, batch_sampler=BatchSampler(RandomSampler(rows, generator=seeded()), 8, False)
    ),
    "counts epochs": lambda rows: DataLoader(rows, 8, sampler=ByEpoch()),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_gives_the_batches_that_it_would_have_given(model, kind):
    JITTER.seed(0)
    wanted = list(LOADERS[kind](Augmented()))
    JITTER.seed(0)
    loader = LOADERS[kind](Augmented())
    assert ampcheck.check(model, data=loader, compute_loss=loss, **QUICK).passed
    torch.testing.assert_close(list(loader), wanted, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_no_worker_stays_behind_and_the_users_own_go_on(model, data):
    loader = DataLoader(torch.cat(data), 32, num_workers=1, persistent_workers=True)
    next(epoch := iter(loader))
    own_workers = multiprocessing.active_children()
    assert ampcheck.check(model, data=loader, compute_loss=loss, **QUICK).passed
    assert set(multiprocessing.active_children()) == set(own_workers)
    torch.testing.assert_close(list(epoch), data[1:])


def test_a_functions_generator_draws_alike_in_every_run_and_is_rewound(model, data):
    generator = seeded()

    def noisy_loss(model, batch):
        return loss(model, batch + torch.randn(batch.shape, generator=generator).to(batch.device))

    options = QUICK | {"checks": "gradients"}
    [result] = ampcheck.check(model, data=data, compute_loss=noisy_loss, **options).results
    assert result.outcome == "passed" and result.metrics["gradient_error"] < 0.01
    assert generator.get_state().equal(seeded().get_state())


def modes_of_torch():
    autocast = [
        (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")
    ]
    torch.autocast_increment_nesting()
    nesting = torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, nesting


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(
    "region",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.autocast("cuda", torch.bfloat16, cache_enabled=False),
    ],
)
def test_the_callers_region_changes_no_result_and_is_left_as_it_was(model, data, region):
    def results(region):
        with region():
            before = modes_of_torch()
            options = QUICK | {"checks": "runs, parity"}
            reports = [
                ampcheck.check(model, data=data, train_step=own_step, **options),
                ampcheck.check(model, data=data, compute_loss=loss, **options | CPU),
            ]
            assert modes_of_torch() == before
        return [(r.outcome, r.metrics) for report in reports for r in report.results]

    plain = results(nullcontext)
    assert results(region) == plain and {outcome for outcome, _ in plain} == {"passed"}


@pytest.mark.parametrize("first_use", ["step", "zero_grad", "unscale_", "scaler.step", "caught"])
def test_the_live_models_optimizer_is_refused_before_it_changes_anything(model, data, first_use):
    live = torch.optim.AdamW(model.parameters())
    loss(model, data[0]).backward()
    before = [(weight.clone(), weight.grad.clone()) for weight in model.parameters()]

    def train_step(model, batch, optimizer, scaler):
        value = own_step(model, batch, optimizer, scaler)
        uses = {"unscale_": lambda: scaler.unscale_(live), "scaler.step": lambda: scaler.step(live)}
        with suppress(Exception) if first_use == "caught" else nullcontext():
            uses.get(first_use, getattr(live, first_use, live.step))()
        return value

    with pytest.raises(ampcheck.InputError, match=r"optimizer of the original.*test_live_obj"):
        ampcheck.check(model, data=data, train_step=train_step, **QUICK)
    after = [(weight, weight.grad) for weight in model.parameters()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    live.step()
    assert not model[0].weight.equal(before[0][0])
