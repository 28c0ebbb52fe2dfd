"""One process uses real cards and virtual ones, and objects pass from one to the other."""

import copy
import gc
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ampcheck
from ampcheck.virtual.placement import CPU, place_of

QUICK = {"modes": "fp16", "steps": 4, "checks": "runs, gradients, memory"}


@pytest.fixture(autouse=True)
def _no_tensors_of_earlier_tests():
    gc.collect()


def make_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8))


def assert_all_passed(report):
    assert {result.outcome for result in report.results} == {"passed"}, report


@pytest.mark.parametrize("profiles", ["detected", "t4"])
@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize("kind", ["model", "model on the CPU", "case"])
def test_live_objects_are_checked_on_the_card_that_they_are_on(kind, index, profiles):
    device, seen = torch.device("cuda", index), set()
    model = make_model().to("cpu" if kind == "model on the CPU" else device)
    criterion = nn.CrossEntropyLoss(weight=torch.ones(8)).to(device)
    data, before = list(torch.randn(4, 32, 16, device=device)), copy.deepcopy(model.state_dict())

    def loss(model, batch):
        seen.add(batch.device)
        return criterion(model(batch.to(device)), batch[:, :8].argmax(1))

    if kind == "case":
        functions = {"make_model": lambda: copy.deepcopy(model), "make_data": lambda: data}
        subject, given = ampcheck.Case(name="live", **functions), {}
    else:
        subject, given = model, {"data": data}
    random_states = torch.cuda.get_rng_state_all()
    assert_all_passed(
        ampcheck.check(subject, **given, compute_loss=loss, profiles=profiles, **QUICK)
    )
    assert seen == {device} and torch.cuda.current_device() == 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(torch.cuda.get_rng_state_all(), random_states)


def test_the_virtual_gpu_computes_on_copies_of_real_tensors():
    weight = torch.ones(3, device="cuda:1", requires_grad=True)
    total, generator = torch.zeros(3, device="cuda:1"), torch.Generator("cuda")
    with ampcheck.virtual_gpu("t4"):
        for _ in range(2):
            total.add_(torch.arange(3, device=weight.device))
        (weight * total).sum().backward()
        assert (weight.grad.tolist(), weight.grad.device.index) == ([0, 2, 4], 1)
        draws = [torch.rand(2, device="cuda", generator=generator).tolist() for _ in range(2)]
        assert draws[0] != draws[1]
        with pytest.raises(RuntimeError, match="cuda:1 and cpu"):
            weight + torch.ones(3)
    assert weight.grad is None and total.tolist() == [0, 0, 0]


def test_a_real_tensors_place_is_its_card():
    assert [place_of(torch.ones(1, device=d)) for d in ("cpu", "cuda", "cuda:3")] == [CPU, 0, 3]


@pytest.mark.parametrize("profiles", ["t4, detected", "detected, t4"])
def test_what_one_kind_of_gpu_left_behind_does_not_fail_the_other(profiles):
    @cache
    def offsets(device):
        return torch.linspace(0, 1, 16, device=device)

    def make_data():
        generator, mixing = torch.Generator("cuda").manual_seed(0), torch.eye(16, device="cuda")
        while True:
            yield torch.randn(32, 16, device="cuda", generator=generator) @ mixing

    kinds = []

    def loss(model, batch):
        batch = batch + offsets(batch.device)
        kinds.append(torch.cuda.get_device_name())
        if kinds[-1] == kinds[0]:  # The first kind stops early, and leaves batches to be drawn.
            raise RuntimeError("not on this card")
        return F.cross_entropy(model(batch), batch[:, :8].argmax(1))

    case = ampcheck.Case(name="both", make_model=make_model, make_data=make_data, compute_loss=loss)
    first, second = ampcheck.check(case, profiles=profiles, **QUICK | {"checks": "runs"}).results
    assert "not on this card" in first.reason
    assert second.outcome == "passed", second.reason


@pytest.mark.parametrize(("profile", "evidence"), [(None, "measured"), ("a100", "simulated")])
def test_a_function_of_tensors_on_a_real_card_is_checked(profile, evidence):
    layer, x = nn.Linear(16, 8).cuda(), torch.randn(4, 16, device="cuda")
    ampcheck.assert_matches_fp32(layer, x, profiles=profile)
    ampcheck.assert_matches_fp32(lambda x: layer(x).tanh(), x, profiles=profile)
    with pytest.raises(AssertionError, match=rf"(?s){evidence}.*forward-overflow"):
        ampcheck.assert_matches_fp32(torch.exp, x + 20, profiles=profile)
    assert layer.weight.is_cuda and layer.weight.grad is None
