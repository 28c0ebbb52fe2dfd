"""What a library asks of the GPU as it is imported bears only on the runs that use it."""

from importlib import import_module

import pytest
import torch
from scripting import Project

import ampcheck
from ampcheck.cases.settings import make_settings
from ampcheck.drivers.processes.import_time_queries import ImportTimeQueries
from ampcheck.drivers.script.trials import Trials
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import FP32
from ampcheck.hooks import private
from ampcheck.run.plan import Plan

ASKING = """
import torch
MAJOR = torch.cuda.get_device_capability()[0]
class Layer(torch.nn.Linear):
    pass
"""
FRAMEWORK = """
import bitsandbytes
def quantized(model):
    return model.insert(0, bitsandbytes.Layer(16, 16).cuda()), bitsandbytes.MAJOR
"""


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "bitsandbytes.py").write_text(ASKING)
    (folder / "framework.py").write_text(FRAMEWORK)
    monkeypatch.syspath_prepend(folder)
    return folder


def test_gpus_share_a_run_until_it_uses_the_library(libraries, tmp_path, tmp_path_factory, request):
    project = Project(tmp_path, tmp_path_factory.mktemp("s"), "import framework")
    request.addfinalizer(project.close)
    project.enter(request.getfixturevalue("monkeypatch"))

    def facts_read(profile, text):
        project.write(f"import framework\n{text}\ntrain()")
        trials = Trials(project.source, make_settings(), project.scratch)
        run = trials.run(find_profile(profile), Plan(mode=FP32, steps=1), lambda step: None)
        assert run.crash is None
        return run.profile_facts_read

    assert facts_read("t4", "") == facts_read("a100", "") == set()
    assert project.count_servers() == 1
    # That server's library believes in a T4.
    assert facts_read("a100", "assert framework.quantized(model)[1] == 8") == {"capability"}
    assert facts_read("t4", "framework.quantized(model)") == {"capability"}
    assert facts_read("a100", "") == set()
    late = "def step(batch, step=step):\n    assert framework.bitsandbytes.MAJOR == 8; step(batch)"
    assert facts_read("a100", late) == {"capability"}


def test_any_other_library_counts_at_once(libraries):
    import_queries = ImportTimeQueries()
    with ampcheck.virtual_gpu("t4") as gpu, import_queries.set_apart():
        exec(ASKING, {"__name__": "bitsandbytes.specs"})
        assert (gpu.consulted, import_queries.profile_facts_read) == (set(), {"capability"})
        exec(ASKING, {"__name__": "unsloth"})
        assert gpu.consulted == {"capability"}


def test_has_triton_keeps_no_answer_for_the_next_gpu(monkeypatch):
    import_module(private.COMPILER_MODULE)  # Before the pretence, or it would import Triton.
    monkeypatch.setattr(private.HAS_TRITON[0], "has_triton_package", lambda: True)
    for profile in "t4", "a100":  # For an older GPU torch goes on to import Triton itself.
        with ampcheck.virtual_gpu(profile) as gpu:
            assert torch.utils._triton.has_triton()
            assert gpu.consulted == {"capability"}
