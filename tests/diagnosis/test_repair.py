import copy
import inspect

import pytest
import torch
from checking import assert_fault, assert_quiet, examine, write_model
from torch import nn

import ampcheck
from ampcheck.errors import InputError

LOUD = """
    class Loud(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.gain = gain

        def forward(self, x):
            return x * self.gain / self.gain

    def make_model():
        layers = nn.Linear(16, 32), Loud(1e6), nn.Linear(32, 32), Loud(2)
        return nn.Sequential(*layers, nn.Linear(32, 4), Loud(1e7))
"""


def test_the_tried_fix_keeps_the_fewest_modules_and_works_when_applied(tmp_path):
    cause = examine(write_model(tmp_path, LOUD), checks=["runs"])["runs"].findings[0]
    assert (cause.module, cause.op, cause.tried) == ("1", "mul", True)
    assert "tried: the check then passes, and a step takes" in cause.fix
    assert 'ampcheck.keep_fp32(model, "1", "5")' in cause.fix
    applied = """
    import ampcheck
    make_model = lambda plain=make_model: ampcheck.keep_fp32(plain(), "1", "5")
    """
    assert_quiet(examine(write_model(tmp_path, LOUD + applied)))


def test_a_module_that_casts_by_itself_is_tried_by_its_line(tmp_path):
    path = write_model(tmp_path, LOUD.replace("x * self.gain", "x.half() * self.gain"))
    cause = examine(path, checks=["runs"])["runs"].findings[0]
    assert cause.tried and "keep_fp32" not in cause.fix
    assert f"model.py:{cause.line} in float32 (tried: the check passes)" in cause.fix


def test_a_fix_that_did_not_help_says_so(tmp_path):
    refusing = """
    def compute_loss(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return loss * torch.inf if model[0](batch[0]).dtype == torch.float16 else loss
    """
    cause = examine(write_model(tmp_path, LOUD + refusing), checks=["runs"])["runs"].findings[0]
    assert cause.tried
    assert "the check still fails" in cause.fix


def test_a_fault_outside_any_module_is_tried_by_its_line(tmp_path):
    loss = "compute_loss = lambda m, b: (m(b[0]) * 1e6).float().square().mean() / 1e12"
    cause = examine(write_model(tmp_path, loss), checks=["runs"])["runs"].findings[0]
    assert (cause.code, cause.tried, "keep_fp32" in cause.fix) == ("forward-overflow", True, False)
    assert f"model.py:{cause.line} in float32 (tried: the check passes)" in cause.fix


def test_a_fix_that_cannot_be_applied_is_not_called_tried(tmp_path):
    loss = "compute_loss = lambda m, b: m(b[0]).masked_fill(b[0][:, :4] > 0, -1e9).exp().mean()"
    cause = examine(write_model(tmp_path, loss), checks=["runs"])["runs"].findings[0]
    assert (cause.code, cause.tried, "ried" in cause.fix) == ("constant-overflow", False, False)


class Collecting(nn.Linear):
    def forward(self, x, seen):
        seen.append(seen[0].dtype)
        return super().forward(x)


def test_keep_fp32_leaves_a_list_the_callers_own():
    seen = [torch.ones(2).bfloat16()]
    ampcheck.keep_fp32(Collecting(2, 2), "")(seen[0], seen=seen)
    assert (seen[0].dtype, seen[1]) == (torch.bfloat16, torch.float32)


def test_keep_fp32_runs_each_replica_on_its_own_gpu():
    with ampcheck.virtual_gpu("a100", 2), torch.autocast("cuda"):
        model = ampcheck.keep_fp32(nn.Sequential(nn.Linear(4, 4)), "0").cuda()
        assert nn.DataParallel(model)(torch.ones(4, 4, device="cuda")).dtype == torch.float32


def test_keep_fp32_leaves_the_model_its_own_in_every_other_way():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    names = list(model.state_dict())
    twin = copy.deepcopy(ampcheck.keep_fp32(model, "1"))
    nn.init.zeros_(twin[1].weight)
    with torch.autocast("cpu"):
        assert (model[0](torch.ones(2)).dtype, model(torch.ones(2)).dtype) == (
            torch.bfloat16,
            torch.float32,
        )
        assert twin(torch.ones(2)).equal(twin[1].bias)
    assert list(model.state_dict()) == names
    assert list(inspect.signature(model[1].forward).parameters) == ["input"]
    with pytest.raises(InputError, match="Unknown module 'head'"):
        ampcheck.keep_fp32(model, "head")


def test_blame_reaches_the_matmul_inside_cdist(tmp_path):
    distances = """
    def compute_loss(model, batch):
        points = batch[0][:, :4].repeat(2, 1) + torch.arange(64, device="cuda")[:, None] / 8
        moved = points + model(batch[0]).repeat(2, 1) / 100
        how = "donot_use_mm_for_euclid_dist" if FIXED else "use_mm_for_euclid_dist"
        return torch.cdist(moved, points, compute_mode=how).min(1).values.mean()  # fault
    """
    cause = assert_fault(tmp_path, distances, "parity", "precision-loss", "tf32").findings[0]
    assert cause.op == "cdist" and "tried: the check passes" in cause.fix
    assert "compute_mode" in cause.fix


def test_a_cause_that_no_run_confirms_gets_no_stock_advice(tmp_path):
    two_causes = """
    def compute_loss(model, batch):
        logits = model(batch[0])
        wrong = 1.5 if logits.itemsize == 2 or torch.is_autocast_enabled("cuda") else 1.0
        return wrong * F.cross_entropy(logits + 300 - 300, batch[1])
    """
    cause = examine(write_model(tmp_path, two_causes), "bf16", checks="gradients")["gradients"]
    assert "No run has confirmed" in cause.findings[0].message
    assert cause.findings[0].fix.startswith("None was found")
