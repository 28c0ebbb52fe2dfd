import copy
import inspect

import pytest
import torch
from checking import assert_quiet, examine, write_model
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
    assert "tried: the check then passes, and a step takes an estimated" in cause.fix
    assert 'ampcheck.keep_fp32(model, "1", "5")' in cause.fix
    applied = """
    import ampcheck
    make_model = lambda plain=make_model: ampcheck.keep_fp32(plain(), "1", "5")
    """
    assert_quiet(examine(write_model(tmp_path, LOUD + applied)))


def test_a_fix_that_did_not_help_says_so(tmp_path):
    path = write_model(tmp_path, LOUD.replace("x * self.gain", "x.half() * self.gain"))
    cause = examine(path, checks=["runs"])["runs"].findings[0]
    assert cause.tried
    assert "the check still fails" in cause.fix


def test_a_fault_outside_any_module_is_not_called_tried(tmp_path):
    path = write_model(
        tmp_path, "compute_loss = lambda m, b: (m(b[0]) * 1e6).float().square().mean()"
    )
    cause = examine(path, checks=["runs"])["runs"].findings[0]
    assert (cause.code, cause.tried, "ried" in cause.fix) == ("forward-overflow", False, False)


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
