"""The marker and the fixture in users' own tests."""

import pytest

USERS_TESTS = """
import pytest, torch

REAL = torch.cuda.is_available

@pytest.fixture
def layer():
    return torch.nn.Linear(4, 4).cuda()

@pytest.mark.ampcheck(profiles=["t4", "a100"], modes=["fp32", "fp16", "bf16"])
def test_with_the_fixture(ampcheck_target):
    layer = torch.nn.Linear(4, 4).to(ampcheck_target.device)
    with ampcheck_target.autocast():
        assert layer(torch.ones(4, device="cuda")).dtype == ampcheck_target.dtype
    assert ampcheck_target.scaler().is_enabled() == (ampcheck_target.mode.name == "fp16")
    assert torch.cuda.get_device_capability() == ampcheck_target.profile.capability

@pytest.fixture(scope="module")
def built_outside():
    return torch.cuda.is_available is REAL

@pytest.mark.ampcheck(profiles="a100", modes="bf16", gpus=2)
def test_with_the_marker_alone(layer, built_outside):
    assert built_outside
    with torch.autocast("cuda", dtype=torch.float16):
        assert layer(torch.ones(4, device="cuda")).dtype == torch.bfloat16
    assert torch.cuda.device_count() == 2

@pytest.mark.ampcheck(profiles="cpu", modes="bf16")
def test_on_the_cpu(ampcheck_target):
    with ampcheck_target.autocast():
        assert torch.nn.Linear(4, 4)(torch.ones(4)).dtype == torch.bfloat16

def test_afterwards():
    assert torch.cuda.is_available is REAL
"""


def test_marked_tests_run_on_each_virtual_gpu_with_the_same_skips(project):
    project.write("test_it.py", USERS_TESTS)
    run = project.run("-rs")
    run.assert_outcomes(passed=8, skipped=1)
    run.stdout.fnmatch_lines(["SKIPPED*bf16 needs compute capability 8.0*"])


def test_the_fixture_alone_takes_the_defaults_or_the_command_line(project):
    project.write("test_it.py", "def test_it(ampcheck_target): ...")
    assert project.ids("--ampcheck-mode=fp16") == [
        f"test_it.py::test_it[{profile}-fp16]" for profile in ("gtx1080ti", "t4", "a100")
    ]


def test_a_tests_own_marker_wins_over_its_modules(project):
    project.write(
        "test_it.py",
        "import pytest\npytestmark = pytest.mark.ampcheck(profiles='l4', modes='fp16')\n"
        "@pytest.mark.ampcheck(modes='tf32')\ndef test_it(): ...",
    )
    assert project.ids() == ["test_it.py::test_it[l4-tf32]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("profile='t4'", "Did you mean 'profiles'"), ("'t4'", "Name the arguments")],
)
def test_a_wrong_marker_is_one_clear_error(project, arguments, message):
    project.write(
        "test_it.py", f"import pytest\n@pytest.mark.ampcheck({arguments})\ndef test(): ..."
    )
    run = project.run()
    run.assert_outcomes(errors=1)
    assert message in run.stdout.str()
    assert "Traceback" not in run.stdout.str()
