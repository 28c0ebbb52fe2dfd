"""`--ampcheck-virtual-gpu`, through real pytest runs."""

import os

import pytest
import torch

CONFTEST = """
import pytest, torch

assert torch.cuda.is_available()

@pytest.fixture(scope="session")
def layer():
    return torch.nn.Linear(4, 4).cuda()
"""
SUITE = """
import subprocess, sys, unittest
import pytest, torch
from hypothesis import given, strategies

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

def test_fixture(layer):
    with torch.autocast("cuda"):
        assert layer(torch.ones(4, device="cuda")).dtype == torch.float16

@given(strategies.integers(0, 1))
def test_hypothesis(index):
    assert torch.ones(1, device=index).get_device() == index

class Classic(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.ones = torch.ones(2).cuda()

    def test_card(self):
        self.assertEqual(torch.cuda.get_device_capability(self.ones.device), (7, 5))

    def test_graph(self):
        torch.cuda.cudart().cudaMalloc

@pytest.fixture
def graph():
    return torch.cuda.cudart().cudaMalloc

def test_graph_in_a_fixture(graph): ...

def test_synchronises():
    with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        torch.cuda.set_sync_debug_mode("error")

def test_wrong_device(layer):
    layer(torch.ones(4))

def test_own_device_check():
    if not torch.ones(1).is_cuda:
        raise ValueError("x must be a CUDA tensor")

def test_own_assertion():
    assert "NVML" == "CUDA driver"

def test_a_child_without_torch_does_not_import_it():
    code = "import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
"""
CHILDREN = """
import os, subprocess, sys
import pytest, torch
import torch.distributed as dist

def rank_of_two(rank, file, shared):
    dist.init_process_group("nccl", init_method=f"file://{file}", rank=rank, world_size=2)
    torch.cuda.set_device(rank)
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    assert (total.item(), total.get_device(), shared.get_device()) == (2, rank, 1)
    flat = torch.empty(8, device="cuda")  # NCCL ignores the shapes, and gloo does not.
    dist.all_gather_into_tensor(flat, total.expand(2, 2) + rank, dist.new_group(backend="nccl"))
    assert flat.tolist() == [2] * 4 + [3] * 4
    dist.destroy_process_group()

def test_spawn(tmp_path):
    torch.multiprocessing.spawn(rank_of_two, (tmp_path / "store", torch.ones(1, device=1)), 2)

def wrong_device(rank):
    torch.ones(2).cuda() + torch.ones(2)

def test_a_fault_in_a_child_fails():
    torch.multiprocessing.spawn(wrong_device)

def graph(rank):
    torch.cuda.cudart().cudaMalloc

def test_a_graph_in_a_spawned_child():
    torch.multiprocessing.spawn(graph)

def test_a_graph_in_a_subprocess():
    subprocess.run([sys.executable, "-c", "import torch; torch.cuda.cudart().a"], check=True)

def test_torchrun(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, torch; torch.distributed.init_process_group('nccl');"
        "x = torch.ones(1, device=int(os.environ['LOCAL_RANK'])); torch.distributed.all_reduce(x);"
        "assert x.is_cuda and x.item() == 2; torch.distributed.destroy_process_group()"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=gpu"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *loopback, tmp_path / "job.py"], check=True)
"""


def test_a_cuda_suite_runs_and_only_what_cannot_be_simulated_is_skipped(project):
    project.write("conftest.py", CONFTEST)
    project.write("test_it.py", SUITE)
    project.write("test_import.py", "import torch\ntorch.cuda.cudart().cudaMalloc\ndef test(): ...")
    project.write("pytest.ini", "[pytest]\nampcheck_gpus = 2")
    environment, is_available = dict(os.environ), torch.cuda.is_available
    run = project.run("--ampcheck-virtual-gpu", "t4", "-rsf")
    run.assert_outcomes(passed=4, failed=3, skipped=4)
    run.stdout.fnmatch_lines(
        [
            "ampcheck: The GPU was virtual (2 x Tesla T4)*",
            "ampcheck: 4 tests were skipped for what it cannot*: a call to the CUDA driver (3), *",
            "SKIPPED*The virtual GPU cannot simulate a call to the CUDA driver.",
            "FAILED*test_wrong_device*",
            "FAILED*test_own_device_check*",
            "FAILED*test_own_assertion*",
        ]
    )
    assert torch.cuda.is_available is is_available
    assert os.environ.get("PYTHONPATH") == environment.get("PYTHONPATH")


def test_a_child_with_its_own_environment_and_sitecustomize_inherits_the_gpu(project):
    project.write("site/sitecustomize.py", "import os; os.environ['CUSTOMIZED'] = 'yes'")
    project.write(
        "test_it.py",
        """
import subprocess, sys
CHILD = '''
import os, ampcheck.hooks.ops, torch
assert os.environ["CUSTOMIZED"] and torch.cuda.device_count() == 1 and torch.ones(1).cuda().is_cuda
'''
def test_it():
    environment = {"PYTHONPATH": "site", "CUDA_VISIBLE_DEVICES": "1"}
    subprocess.run([sys.executable, "-c", CHILD], env=environment, check=True)
""",
    )
    project.run("-o", "ampcheck_virtual_gpu=t4", "-o", "ampcheck_gpus=2").assert_outcomes(passed=1)


def test_the_checks_keep_their_own_devices_and_labels(project):
    project.model(profiles="cpu,t4", modes="bf16,fp16")
    project.write("test_it.py", "import torch\ndef test_it(): torch.ones(1).cuda()")
    project.write("pytest.ini", "[pytest]\nampcheck_virtual_gpu = t4  # Our CI has no GPU.")
    run = project.run("--ampcheck=model.py", "test_it.py", "--ampcheck-json=out.json")
    run.assert_outcomes(passed=3, skipped=2)
    passed = [each for each in project.report()["results"] if each["outcome"] == "passed"]
    assert {(each["profile"], each["evidence"]) for each in passed} == {
        ("cpu", "measured"),
        ("t4", "simulated"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ampcheck-virtual-gpu=t5"], "*Did you mean*"),
        (["--ampcheck-virtual-gpu=cpu"], "*needs the profile of a GPU*"),
        (["--ampcheck-virtual-gpu=t4", "-o", "ampcheck_gpus=none"], "*ampcheck_gpus*"),
    ],
)
def test_a_wrong_option_is_a_usage_error(project, arguments, message):
    run = project.run(*arguments)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    run.stderr.fnmatch_lines([message])


@pytest.mark.slow
def test_spawned_ranks_and_torchrun_inherit_the_gpu_under_xdist(project):
    project.write("test_it.py", CHILDREN)
    options = ["--ampcheck-virtual-gpu=t4", "-o", "ampcheck_gpus=2", "-n", "1"]
    run = project.pytester.runpytest_subprocess(*options)
    run.assert_outcomes(passed=2, failed=1, skipped=2)
    run.stdout.fnmatch_lines(
        ["*2 tests were skipped*a call to the CUDA driver (2).", "FAILED*a_fault_in_a_child*"]
    )
