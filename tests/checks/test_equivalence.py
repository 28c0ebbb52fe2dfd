"""The `equivalence` check, on real repositories."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from scripting import LOOP

import ampcheck
from ampcheck.cases.revision import find_revision

LAYERS = """\
import torch
from torch import nn
from torch.nn import functional as F


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)
        self.out = nn.Linear(32, 32)
        self.register_buffer("rates", 10000 ** -torch.linspace(0, 1, 32))
        self.register_buffer("features", torch.randn(32))

    def forward(self, x):
        x = x + (torch.arange(x.shape[1], device=x.device)[:, None] * self.rates).sin().type_as(x)
        q, k, v = self.qkv(x + self.features.type_as(x)).chunk(3, -1)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        mixed = (q @ k.mT / 32**0.5).masked_fill(future, -torch.inf).softmax(-1) @ v
        return self.out(F.dropout(mixed, 0.1))
"""
MODEL = """\
import torch
from torch import nn
from torch.nn import functional as F
from blocks.layers import Attention


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 32)
        self.mixer = Attention()
        self.head = nn.Linear(32, 64)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.mixer(x))


def make_model():
    return Model()


def make_data():
    return list(torch.load("tokens.pt"))


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)


def compute_loss(model, tokens):
    logits = model(tokens)[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, tokens[:, 1:].flatten())
"""
BY_HAND = "(q @ k.mT / 32**0.5).masked_fill(future, -torch.inf).softmax(-1) @ v"
FUSED = "F.scaled_dot_product_attention(q, k, v, is_causal=True)"
CHECKPOINTED = "torch.utils.checkpoint.checkpoint(self.mixer, x, use_reentrant=False"
slow = pytest.mark.slow


class Repository:
    def __init__(self, path):
        self.path = path
        self.git("init", "-q", "-b", "main")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", *identity, *arguments]
        return subprocess.run(command, cwd=self.path, check=True, capture_output=True).stdout

    def commit(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)
        self.git("add", *files)
        self.git("commit", "-qm", "A commit")

    def edit(self, name, *pairs):
        text = (self.path / name).read_text()
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (self.path / name).write_text(text)

    def snapshot(self):
        files = (each for each in self.path.rglob("*") if each.is_file())
        return {each: each.read_bytes() for each in files if "__pycache__" not in each.parts}

    def check(self, subject="model.py", **options):
        defaults = {"profiles": "a100", "modes": "bf16", "steps": 6, "checks": "equivalence"}
        (result,) = ampcheck.check(subject, **defaults | {"against": "main"} | options).results
        return result

    def pytest(self, *arguments, **variables):
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
        environment = os.environ | variables
        return subprocess.run(
            command, cwd=self.path, env=environment, capture_output=True, text=True
        )


@pytest.fixture
def empty(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Repository(tmp_path / "project")


@pytest.fixture
def repository(empty, monkeypatch):
    """Its package is on the path, as after `pip install -e`. Its data is untracked."""
    import torch

    empty.commit({"model.py": MODEL, "src/blocks/__init__.py": "", "src/blocks/layers.py": LAYERS})
    tokens = torch.randint(64, (4, 8, 24), generator=torch.Generator().manual_seed(0))
    torch.save(tokens, empty.path / "tokens.pt")
    monkeypatch.syspath_prepend(empty.path / "src")
    yield empty
    for name in "blocks", "blocks.layers":
        sys.modules.pop(name, None)


def cause_of(result):
    assert result.outcome == "failed", result.reason
    assert result.findings[0].code == "not-equivalent"
    return result.findings[0]


def test_a_refactor_passes_and_nothing_is_touched(repository):
    """It is fused, renamed, built in another order, and logs a random number before its dropout."""
    repository.edit("src/blocks/layers.py", BY_HAND, FUSED)
    embed, mixer = (
        "        self.embed = nn.Embedding(64, 32)\n",
        "        self.mixer = Attention()\n",
    )
    repository.edit("model.py", embed + mixer, mixer + embed, "self.head", "self.to_logits")
    repository.edit("model.py", "    logits = ", "    print(torch.rand(3))\n    logits = ")
    repository.edit("model.py", "nn.Linear(32, 64)", "nn.Linear(32, 64)  # Moved.")
    before = repository.snapshot()
    result = repository.check()
    assert result.outcome == "passed", result.reason
    assert "head.weight as to_logits.weight" in result.findings[0].message
    assert 0 < result.metrics["gradient_error"] < 1e-5 < result.metrics["gradient_error_in_mode"]
    assert repository.snapshot() == before


def test_a_changed_buffer_is_found_although_the_weights_are_given(repository):
    repository.edit("src/blocks/layers.py", "10000 **", "500 **")
    repository.edit("model.py", "    return Model()", "    torch.rand(5)\n    return Model()")
    cause = cause_of(repository.check())
    assert (cause.module, Path(cause.file).name, cause.line) == ("mixer", "layers.py", 11)
    assert "mixer.qkv" in cause.message and "model.py:20" in cause.message
    assert '-         self.register_buffer("rates", 10000' in cause.message


@slow
@pytest.mark.parametrize(
    ("file", "old", "new", "module", "told"),
    [
        ("src/blocks/layers.py", ".triu(1)", ".triu(2)", "mixer", "first output"),
        ("src/blocks/layers.py", "mixed, 0.1", "mixed, 0.11", "mixer", "first output"),
        ("src/blocks/layers.py", "k.mT", "k.detach().mT", "mixer", "first gradient"),
        ("src/blocks/layers.py", "randn(32)", "randn(32) * 0.9", "mixer", "first output"),
        (
            "model.py",
            "self.mixer(x)",
            f"{CHECKPOINTED}, preserve_rng_state=False)",
            "mixer",
            "gradient",
        ),
        ("model.py", "flatten())", "flatten(), label_smoothing=0.01)", None, "code after it"),
        ("model.py", "weight_decay=0.1", "weight_decay=0.09", None, "the optimizer"),
    ],
)
def test_a_change_of_meaning_is_shown_at_its_line(repository, file, old, new, module, told):
    repository.edit(file, old, new)
    result = repository.check()
    cause = cause_of(result)
    assert "In FP32" in result.reason and told in cause.message and cause.module == module
    assert new in (repository.path / file).read_text().splitlines()[cause.line - 1]


def test_the_same_in_fp32_and_less_accurate_in_the_mode(repository):
    loss = "    return F.cross_entropy(logits,"
    repository.edit("model.py", loss, f"    logits = logits + 300\n{loss}")
    result = repository.check()
    cause = cause_of(result)
    assert "In bf16, the code is less accurate" in result.reason
    assert cause.line == 33 and "+     logits = logits + 300" in cause.message


@slow
def test_weights_that_cannot_be_matched_and_accepting_that(repository):
    repository.edit("model.py", "nn.Linear(32, 64)", "nn.Linear(32, 80)")
    result = repository.check(ignore={"not-equivalent": "a larger vocabulary"})
    assert result.outcome == "passed" and "cannot be matched" in result.reason
    assert "Only main has head.weight [64, 32]" in result.findings[0].message


@slow
def test_another_initialisation_is_a_warning(repository):
    scaled = "nn.Linear(32, 64)\n        nn.init.normal_(self.head.weight, std=0.02)"
    repository.edit("model.py", "nn.Linear(32, 64)", scaled)
    result = repository.check()
    assert result.outcome == "passed"
    assert [(f.severity, "head.weight" in f.message) for f in result.findings] == [
        ("warning", True)
    ]


NORMS = f"self.layers = nn.Sequential({'nn.LayerNorm(32), nn.Linear(32, 32), ' * 2})"


@slow
def test_an_inserted_layer_shifts_the_names_of_layers_that_start_alike(repository):
    repository.edit("model.py", "self.mixer = Attention()", NORMS, "self.mixer", "self.layers")
    repository.git("commit", "-qam", "Layers")
    repository.edit("model.py", "nn.Sequential(", "nn.Sequential(nn.Identity(), nn.Identity(), ")
    result = repository.check()
    assert result.outcome == "passed", result.reason


@slow
def test_a_script_without_autocast_is_compared_too(empty):
    script = LOOP.replace('torch.autocast("cuda")', "torch.enable_grad()") + "train(1)\n"
    empty.commit({"train.py": script})
    empty.edit("train.py", "nn.GELU()", "nn.ReLU()")
    assert cause_of(empty.check(None, script="train.py")).module == "1"


@slow
def test_the_outputs_of_a_model_that_is_served_too(repository):
    served = "\n\ndef compute_outputs(model, tokens):\n    return model(tokens).softmax(-1)\n"
    repository.commit({"model.py": MODEL + served})
    repository.edit("model.py", ".softmax(-1)", ".softmax(1)")
    result = repository.check()
    assert cause_of(result).line == 37 and "output differs" in result.reason
    repository.edit("model.py", ".softmax(1)", ".softmax(5)")
    assert repository.check().outcome == "error"


@slow
def test_two_ranks(repository):
    repository.edit("src/blocks/layers.py", BY_HAND, FUSED)
    repository.edit("model.py", "    return Model()", "    torch.rand(5)\n    return Model()")
    result = repository.check(world_size=2, sharding="fsdp")
    assert result.outcome == "passed", (result.reason, result.findings)


@slow
def test_an_installed_copy_is_an_error(repository, tmp_path, monkeypatch):
    repository.edit("src/blocks/layers.py", ".triu(1)", ".triu(2)")
    copy = tmp_path / Path(sysconfig.get_path("purelib")).name / "blocks"
    copy.mkdir(parents=True)
    for file in (repository.path / "src/blocks").glob("*.py"):
        (copy / file.name).write_bytes(file.read_bytes())
    monkeypatch.syspath_prepend(copy.parent)
    result = repository.check()
    assert result.outcome == "error" and "pip install -e" in result.reason


@slow
def test_a_submodule_comes_from_the_revision(repository):
    inner = Repository(repository.path / "src/blocks")
    inner.commit({"__init__.py": "", "layers.py": LAYERS})
    repository.git("rm", "-qr", "--cached", "src/blocks")
    repository.git("add", "src/blocks")
    repository.git("commit", "-qm", "A submodule")
    inner.commit({"layers.py": LAYERS.replace(".triu(1)", ".triu(2)")})
    cause = cause_of(repository.check())
    assert (Path(cause.file).name, cause.line) == ("layers.py", 17)


@slow
def test_an_extension_whose_source_has_changed_is_an_error(repository):
    built = Path(importlib.util.find_spec("regex._regex").origin)
    shutil.copy(built, repository.path)
    repository.commit({"model.py": f"import _regex\n{MODEL}", "kernel.c": "int size = 1;\n"})
    repository.edit("kernel.c", "1", "2")
    result = repository.check()
    sys.modules.pop("_regex", None)
    assert result.outcome == "error" and f"cannot build {built.name} as it was" in result.reason


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="It needs inotify.")
def test_native_code_that_reads_a_changed_file_in_any_run_is_an_error(repository):
    opens = "ctypes.CDLL(None).open(b'table', 0)"
    in_bf16 = f"    if logits.dtype == torch.bfloat16:\n        import ctypes\n        {opens}\n"
    repository.edit("model.py", "    return F.cross", f"{in_bf16}    return F.cross")
    repository.commit({"model.py": (repository.path / "model.py").read_text(), "table": "1234"})
    repository.edit("table", "4", "5")
    result = repository.check()
    assert result.outcome == "error" and "table differs at main" in result.reason


READING_TEST = """\
import pathlib, time

def test_that_reads_the_changed_file():
    for _ in range(500):
        pathlib.Path("model.py").read_text()
        time.sleep(0.05)
"""


@slow
def test_other_xdist_workers_may_read_the_changed_files(repository):
    repository.edit("model.py", "return Model()", "return Model()  # A comment.")
    (repository.path / "test_reading.py").write_text(READING_TEST)
    options = ["--ampcheck-against=main", "--ampcheck-profile=a100", "--ampcheck-mode=bf16"]
    options += ["--ampcheck-steps=3", "-k", "equivalence or reads", "-n", "2", "test_reading.py"]
    done = repository.pytest("--ampcheck=model.py", *options, PYTHONPATH="src")
    assert "2 passed" in done.stdout, done.stdout


SCRIPT = f"""{LOOP}
import json
optimizer.param_groups[0]["lr"] = json.load(open("config.json"))["rate"]
train(epochs=2)
torch.save(model.state_dict(), "last.pt")
"""


def test_a_scripts_configuration_comes_from_the_revision(empty):
    empty.commit({"train.py": SCRIPT, "config.json": '{"rate": 0.001}\n'})
    (empty.path / "last.pt").write_text("mine")
    empty.edit("config.json", "0.001", "0.0011")
    cause = cause_of(empty.check(None, script="train.py", whole_script=False))
    assert Path(cause.file).name == "config.json" and '+ {"rate": 0.0011}' in cause.message
    assert (empty.path / "last.pt").read_text() == "mine"


@slow
def test_a_script_that_makes_its_model_before_its_data(empty):
    empty.commit({"train.py": SCRIPT, "config.json": '{"rate": 0.001}\n'})
    made = next(line for line in SCRIPT.splitlines(True) if line.startswith("model = "))
    empty.edit("train.py", made, "", "x = torch.randn", f"{made}x = torch.randn")
    result = empty.check(None, script="train.py", modes="fp16")
    assert result.outcome == "passed", result.reason


@slow
def test_logging_that_draws_random_numbers_is_no_change(empty):
    empty.commit({"train.py": f"{LOOP}train(2)\n"})
    logging = "step(batch)\n            with torch.no_grad():\n                forward(batch)"
    empty.edit(
        "train.py", "  step(batch)", f"  {logging}", "train(2)", "next(iter(loader))\ntrain(2)"
    )
    result = empty.check(None, script="train.py", steps=12)
    assert result.outcome == "passed", result.reason


@slow
def test_checkpointing_is_no_change_when_the_draws_are_given(repository):
    repository.edit("model.py", "self.mixer(x)", f"{CHECKPOINTED})")
    repository.git("commit", "-qam", "Checkpointing")
    repository.edit("model.py", "    logits = ", "    torch.rand(3)\n    logits = ")
    result = repository.check()
    assert result.outcome == "passed", result.reason


@slow
def test_a_revision_that_fails_and_one_without_the_argument(empty):
    parse = "import argparse\nparser = argparse.ArgumentParser()\nparser.parse_args()\n"
    empty.commit({"train.py": f"{parse}{LOOP}1 / 0\n"})
    empty.edit("train.py", "1 / 0", "train(1)", "parse_args", "parse_known_args")
    assert "ZeroDivisionError" in cause_of(empty.check(None, script="train.py")).message
    assert empty.check(None, script="train.py --new").outcome == "skipped"


def test_the_reports_and_a_case_that_the_revision_lacks(repository, tmp_path):
    (repository.path / "new.py").write_text(MODEL)
    options = ["--ampcheck-against=main", "--ampcheck-profile=a100", "--ampcheck-mode=bf16"]
    options += ["--ampcheck-steps=3", "-k", "equivalence", "--ampcheck-html=r.html"]
    done = repository.pytest(
        *["--ampcheck=model.py", "--ampcheck=new.py", "--ampcheck-json=r.json", *options],
        PYTHONPATH=str(repository.path / "src"),
        GITHUB_ACTIONS="true",
        GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md"),
    )
    assert done.returncode == 0, done.stdout
    old, new = json.loads((repository.path / "r.json").read_text())["results"]
    assert (old["outcome"], old["metrics"]["loss_error"]) == ("passed", 0)
    assert (new["outcome"], new["reason"]) == ("skipped", "main has no new.py.")
    summary = (tmp_path / "summary.md").read_text()
    assert "| model | equivalence |\n|---|---|\n| model.py | ok |\n| new.py | skip |" in summary
    assert summary.count("  line [") == 2
    assert "Loss in FP32, at both revisions" in (repository.path / "r.html").read_text()


def test_an_unknown_revision_is_a_usage_error(repository):
    done = repository.pytest("--ampcheck=model.py", "--ampcheck-against=mian")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "no revision 'mian'" in done.stderr


def test_what_to_do_without_the_revision(repository, tmp_path, monkeypatch):
    repository.commit({"notes.txt": ""})
    repository.git("branch", "other")
    repository.git("clone", "-q", "--depth=1", repository.path.as_uri(), "../shallow")
    repository.git("clone", "-q", ".", "../whole")
    with pytest.raises(ampcheck.InputError, match=r"shallow clone.*fetch-depth"):
        find_revision("HEAD~1", tmp_path / "shallow/model.py")
    with pytest.raises(ampcheck.InputError, match="Did you mean 'origin/other'"):
        find_revision("other", tmp_path / "whole/model.py")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ampcheck.InputError, match="in no git repository"):
        find_revision("main", tmp_path / "model.py")


def test_the_changes_of_every_kind(empty, tmp_path):
    empty.commit({"kept": "", "touched": "same", "edited": "old", "gone": "old", "a b/é": "old"})
    empty.commit({"added": "new", "a b/é": "new"})
    (empty.path / "gone").unlink()
    (empty.path / "edited").write_text("new")
    empty.git("update-index", "--skip-worktree", "edited", "kept")
    os.utime(empty.path / "touched", (0, 0))
    (tmp_path / "export").mkdir()
    changes = find_revision("HEAD~1", empty.path).export(tmp_path / "export")
    found = {path.name: before and before.read_text() for path, before in changes}
    assert found == {"added": None, "edited": "old", "gone": "old", "é": "old"}
