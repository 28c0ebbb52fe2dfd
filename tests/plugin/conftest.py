import json
import sys

import pytest

MODEL = """
import torch

def make_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))

def make_data():
    return [torch.randn(8, 8) for _ in range(4)]

def compute_loss(model, batch):
    output = model(batch)
    return (output.float() - batch).square().mean()
"""
OVERFLOW = "output = model(batch) * 1e6 / 1e6"


class Project:
    """A user's folder, in which pytest runs the real plugin on tiny models."""

    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path

    def model(self, name="model.py", overflows=False, extra="", **settings):
        text = MODEL.replace("output = model(batch)", OVERFLOW) if overflows else MODEL
        settings = {"steps": 3, "profiles": "t4", "modes": "fp16", "checks": "runs", **settings}
        return self.write(name, f"{text}\nAMPCHECK = {settings!r}\n{extra}")

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def run(self, *arguments, **options):
        return self.pytester.runpytest(*arguments, **options)

    def ids(self, *arguments):
        return [line for line in self.run("--co", "-q", *arguments).outlines if "::" in line]

    def report(self, name="out.json"):
        return json.loads((self.path / name).read_text(encoding="utf-8"))

    def outcomes(self):
        return {result["id"]: result["outcome"] for result in self.report()["results"]}


@pytest.fixture
def project(pytester, monkeypatch):
    def forget_only_the_users_modules(snapshot):
        """pytester would unload torch's lazy imports too, and those cannot be loaded twice."""
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if str(file).startswith(str(pytester.path)):
                del sys.modules[name]

    monkeypatch.setattr(
        "_pytest.pytester.SysModulesSnapshot.restore", forget_only_the_users_modules
    )
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("ampcheck.hardware.selection.detect_gpu", lambda index: None)
    return Project(pytester)
