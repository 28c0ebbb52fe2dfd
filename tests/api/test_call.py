"""`ampcheck.check`, on live models, cases and paths."""

import copy
import gc
import threading

import pytest
import torch
from checking import by_check, write_model
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import ampcheck

QUICK = {"profiles": "t4", "modes": "fp16", "steps": 4}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 8))


@pytest.fixture
def data():
    return list(torch.randn(4, 32, 16, generator=torch.Generator().manual_seed(0)))


def loss(model, batch):
    return F.cross_entropy(model(batch), batch[:, :8].argmax(1))


def overflowing_loss(model, batch):
    return loss(model, batch.mul_(1e6))


def test_a_live_model_passes_and_stays_as_it_was(model, data):
    loader = DataLoader(torch.cat(data), 32, shuffle=True, generator=torch.Generator())
    before = copy.deepcopy(model.state_dict())
    random_states = torch.get_rng_state(), loader.generator.get_state()
    report = ampcheck.check(model, data=loader, compute_loss=loss, **QUICK)
    assert report.passed and report.raise_on_failure() is None
    parity = by_check(report)["parity"]
    assert (parity.id, parity.outcome) == ("Sequential::parity[t4-fp16]", "passed")
    assert 0 < parity.metrics["loss_drift"] < 0.01 and parity.evidence == "simulated"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close((torch.get_rng_state(), loader.generator.get_state()), random_states)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model(data[0]).shape == (32, 8)


def test_a_failure_has_its_cause_once_and_leaves_the_data_alone(model, data):
    before = copy.deepcopy(data)
    options = QUICK | {"profiles": "t4, a100", "checks": "runs, parity"}
    report = ampcheck.check(model, data=iter(data), compute_loss=overflowing_loss, **options)
    [cause] = report.findings
    assert (report.passed, cause.code, cause.file) == (False, "forward-overflow", __file__)
    assert "float16 ends at 65,504" in str(report) and "forward-overflow" in report._repr_html_()
    with pytest.raises(AssertionError, match="float16 ends at 65,504"):
        report.raise_on_failure()
    torch.testing.assert_close(data, before)


def test_a_case_takes_its_own_settings_and_the_calls(model, data):
    case = ampcheck.Case(
        name="mine",
        make_model=lambda: copy.deepcopy(model),
        make_data=lambda: data,
        compute_loss=loss,
        AMPCHECK={"steps": 3, "checks": "runs", "profiles": "k80"},
    )
    report = ampcheck.check(case, profiles="a100")
    assert [(r.id, r.metrics["steps"]) for r in report.results] == [
        ("mine::runs[a100-fp16]", 3),
        ("mine::runs[a100-bf16]", 3),
    ]


def test_a_finished_case_keeps_neither_its_data_nor_copies_of_it():
    shape = 8, 3, 37  # No other tensor has it.

    def make_data():
        yield from [torch.randn(shape) for _ in range(6)]

    case = ampcheck.Case(
        name="linear",
        make_model=lambda: nn.Linear(37, 4),
        make_data=make_data,
        compute_loss=lambda model, batch: model(batch.sum(1)).float().square().mean(),
    )
    gc.collect()
    gc.disable()
    try:
        assert ampcheck.check(case, checks=["runs", "parity", "memory"], **QUICK).passed
        left = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    finally:
        gc.enable()
    assert sum(each.shape == shape for each in left) == 0


def test_a_path_is_whatever_the_option_takes(tmp_path, monkeypatch):
    monkeypatch.chdir(write_model(tmp_path).parent)
    for subject in ("model", tmp_path, "model.py::runs[t4-fp16]"):
        [result] = ampcheck.check(subject, checks="runs", **QUICK).results
        assert (result.id, result.outcome) == ("model.py::runs[t4-fp16]", "passed")
    missing = ampcheck.check("modle.py", **QUICK)
    assert not missing.passed and "Did you mean 'model.py'" in missing.results[0].reason


def test_a_call_that_checked_nothing_has_not_passed(model, data):
    report = ampcheck.check(model, data=data, compute_loss=loss, profiles="t4", modes="tf32")
    assert not report.passed and "Nothing was checked" in str(report)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": []}, "data is empty"),
        ({"data": iter(())}, "data is empty"),
        ({"data": None}, "needs data="),
        ({"data": {"x": torch.ones(2)}}, r"pass \[batch\]"),
        ({"profile": "t4"}, "Did you mean 'profiles'"),
        ({"steps": 0}, "steps in the call of ampcheck.check must be"),
        ({"compute_loss": lambda batch: 0}, r"compute_loss\(model, batch\)"),
        ({"world_size": 2}, "Put the case in a file"),
    ],
)
def test_a_wrong_call_raises(model, data, change, message):
    with pytest.raises(ampcheck.InputError, match=message):
        ampcheck.check(model, **{"data": data, "compute_loss": loss, **QUICK, **change})


def test_a_model_that_cannot_be_copied_is_refused(model, data):
    model.lock = threading.Lock()
    with pytest.raises(ampcheck.InputError, match=r"cannot be copied.*lock"):
        ampcheck.check(model, data=data, compute_loss=loss)


def test_a_function_that_reaches_for_the_original_model_is_stopped(model, data):
    before = copy.deepcopy(model.state_dict())
    for functions in (
        {"compute_loss": lambda _, batch: loss(model, batch)},
        {"compute_loss": loss, "make_optimizer": lambda _: torch.optim.SGD(model.parameters())},
    ):
        report = ampcheck.check(model, data=data, profiles="cpu", checks="runs", **functions)
        assert "original model" in by_check(report)["runs"].reason and not report.passed
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
