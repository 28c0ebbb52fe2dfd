"""`ampcheck fix` writes the smallest fix that works, as a file that needs only torch."""

import copy
import importlib
import pickle
import shlex
import sys
from pathlib import Path

import pytest
import torch
from checking import assert_quiet, examine, write_model

from ampcheck.cli import main
from ampcheck.diagnosis.fix_file import fix_text
from ampcheck.hardware.modes import find_mode
from ampcheck.text import significant

BLOCKS = """
class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.wide, self.norm = nn.Linear(16, 16, bias=False), nn.LayerNorm(16)
        self.wide.weight.data = gain * torch.eye(16)

    def forward(self, x):
        return self.norm(self.wide(x.tanh()))

def make_model():
    return nn.Sequential(Block(9e4), Block(3e4), Block(10.0), nn.Linear(16, 4))

def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.05)

def compute_outputs(model, batch):
    return model(batch[0])

AMPCHECK = {"steps": 6, "batch_size": 256, "checks": CHECKS}
"""
TRAINED = "CHECKS = 'runs, parity, gradients'\n" + BLOCKS
SERVED = "CHECKS = 'runs, outputs'\ndel compute_loss" + BLOCKS.replace("make_optimizer", "unused")
MENDED = """
import amp_fix
unfixed = make_model
def make_model():
    return amp_fix.apply(unfixed())
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in ("amp_fix", "model"):
        sys.modules.pop(name, None)


def fix(*options, mode="fp16", case="model.py"):
    sys.modules.pop("amp_fix", None)  # As in a new process.
    return main(["fix", case, "--profile", "a100", "--mode", mode, *options])


def written():
    sys.modules.pop("amp_fix", None)
    importlib.invalidate_caches()
    return importlib.import_module("amp_fix")


def test_the_set_has_the_margin_and_no_spare(tmp_path, capsys):
    write_model(tmp_path, TRAINED)
    assert fix() == 0
    assert written().MODULES == ["0.wide", "1.wide"]
    assert "as long as without the fix at batch 256" in capsys.readouterr().out
    assert fix("--margin", "1.5") == 0
    assert written().MODULES == ["0.wide"]


def test_a_fixed_model_still_copies_pickles_and_compiles(tmp_path):
    write_model(tmp_path, SERVED)
    assert fix(mode="fp16_true") == 0
    amp_fix, module = written(), importlib.import_module("model")
    assert amp_fix.MODULES == ["0.norm", "0.wide", "1.norm", "1.wide"]
    plain, x = module.make_model(), torch.randn(8, 16)
    model = amp_fix.apply(copy.deepcopy(plain)).half()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert torch.equal(model[0].wide.weight, plain[0].wide.weight)
    assert model[2].wide.weight.dtype == torch.float16
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        torch.testing.assert_close(each(x.half()).float(), plain(x), atol=0.02, rtol=0)
    mended = write_model(tmp_path, SERVED + MENDED)
    assert_quiet(examine(mended, "fp16_true", checks=["runs", "outputs"]))


def test_a_second_fix_keeps_the_modules_of_the_first(tmp_path):
    write_model(tmp_path, SERVED)
    assert fix("--margin", "1.5") == 0
    write_model(tmp_path, SERVED + MENDED)
    assert fix() == 0
    assert written().MODULES == ["0.wide", "1.wide"]


@pytest.mark.parametrize("mode", ["fp16", "fp16_true"])
def test_a_failure_gives_the_command(tmp_path, mode):
    verdict = examine(write_model(tmp_path, SERVED), mode, checks=["runs"])["runs"]
    assert f"ampcheck fix model.py --profile a100 --mode {mode}" in verdict.findings[0].fix


def test_a_fault_that_no_module_holds_is_told_and_nothing_is_written(tmp_path, capsys):
    write_model(tmp_path, "def compute_loss(model, b):\n    return (model(b[0]) * 1e6).mean()\n")
    assert fix() == 1
    output = capsys.readouterr().out
    assert "No set of modules" in output
    assert "(model(b[0]) * 1e6).mean()" in output
    assert not Path("amp_fix.py").exists()


def test_a_healthy_model_needs_no_file(tmp_path, capsys):
    write_model(tmp_path, "AMPCHECK = {'steps': 4, 'checks': 'runs'}")
    assert fix() == 0
    assert "Nothing to fix" in capsys.readouterr().out
    assert not Path("amp_fix.py").exists()


def test_it_overwrites_neither_another_file_nor_an_edited_fix(tmp_path, capsys):
    write_model(tmp_path, SERVED)
    assert fix() == 0
    edited = Path("amp_fix.py").read_text().replace('"1.wide"', '"2.wide"')
    for text in (edited, "print('mine')\n", ""):
        Path("amp_fix.py").write_text(text)
        assert fix() == 2
        assert Path("amp_fix.py").read_text() == text
    assert "--out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "told"),
    [
        (["--margin", "0.5"], "--margin"),
        (["--mode", "fp32"], "not fp32"),
        (["--mode", "fp16,bf16"], "one mode"),
    ],
)
def test_bad_options_are_named(tmp_path, capsys, options, told):
    write_model(tmp_path)
    assert fix(*options) == 2
    assert told in capsys.readouterr().err


@pytest.mark.slow
def test_a_script_gets_a_fix_too(tmp_path):
    loop = """
model = make_model().cuda()
optimizer, scaler = make_optimizer(model), torch.amp.GradScaler()
for x, y in make_data() * 6:
    finish(forward(model, (x.cuda(), y.cuda())), optimizer, scaler)
"""
    write_model(tmp_path, TRAINED + loop)
    assert fix(case="model.py --unused") == 0
    assert written().MODULES == ["0.wide", "1.wide"]


def test_the_file_keeps_a_modules_writes_to_a_cache_and_sees_through_wrappers():
    class Attend(torch.nn.Module):
        def forward(self, x, cache):
            cache["keys"].append(x)
            cache["length"] += 1
            return sum(cache["keys"]) + cache["pair"][0]

    file = {}
    exec(fix_text(["0"], find_mode("fp16"), 4), file)
    model = torch.nn.ModuleList([Attend()])
    file["apply"](torch.nn.DataParallel(model))
    old = torch.ones(2).half()
    for attend in model[0], torch.compile(model[0], backend="eager", fullgraph=True):
        cache = {"keys": [old], "length": 1, "pair": (old, old)}
        assert attend(old, cache=cache).dtype == torch.float32
        assert (cache["length"], len(cache["keys"])) == (2, 2)
        assert cache["keys"][0] is old and cache["pair"][0] is old


def test_another_models_fix_is_never_replaced(tmp_path, capsys):
    model = write_model(tmp_path, TRAINED)
    assert fix() == 0
    first = Path("amp_fix.py").read_text()
    Path("other.py").write_text(Path(model).read_text())
    assert fix(case="other.py") == 2
    assert 'holds a fix for "model.py' in capsys.readouterr().err
    assert Path("amp_fix.py").read_text() == first


def test_the_printed_command_works_with_a_toml_profile(tmp_path):
    Path("my card.toml").write_text('extends = "a100"\n')
    verdict = examine(write_model(tmp_path, TRAINED), "fp16", ["my card.toml"])["runs"]
    command = shlex.split(verdict.findings[0].fix.rpartition("run: ")[2])
    assert main(command[1:]) == 0 and Path("amp_fix.py").exists()


def test_throughput_has_three_significant_digits():
    assert [significant(each) for each in (0.4499, 7, 12345, 999.6)] == [
        "0.450",
        "7.00",
        "12,300",
        "1,000",
    ]
