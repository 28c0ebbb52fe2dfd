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


OTHER_STYLES = """
import unittest
import pytest, torch
from hypothesis import given, settings, strategies

marked = pytest.mark.ampcheck(profiles=["t4", "a100"], modes=["fp16", "bf16"])
few = settings(max_examples=3)

def dtype_of_a_product(size=2):
    with torch.autocast("cuda"):
        return (torch.ones(size, device="cuda") @ torch.ones(size, 2, device="cuda")).dtype

class Classic(unittest.TestCase):
    def setUp(self):
        self.is_on_a_gpu = torch.cuda.is_available()

    @marked
    def test_marked(self):
        self.assertTrue(self.is_on_a_gpu)
        self.assertEqual(dtype_of_a_product(), self.ampcheck_target.dtype)

    @marked
    def test_fails_in_one_mode(self):
        self.assertEqual(dtype_of_a_product(), torch.float16)

    @marked
    @few
    @given(strategies.integers(1, 4))
    def test_given(self, size):
        self.assertEqual(dtype_of_a_product(size), self.ampcheck_target.dtype)

    def test_plain(self):
        self.assertFalse(hasattr(self, "ampcheck_target"))

@marked
@few
@given(size=strategies.integers(1, 4))
def test_given(ampcheck_target, size):
    assert dtype_of_a_product(size) == ampcheck_target.dtype

@marked
@few
@given(size=strategies.integers(1, 4))
def test_given_with_another_fixture(ampcheck_target, tmp_path, size): ...
"""


def test_the_marker_works_on_unittest_classes_and_with_hypothesis(project):
    project.write("test_it.py", OTHER_STYLES)
    run = project.run("-k", "not another_fixture")
    run.assert_outcomes(passed=12, failed=1, skipped=4)
    run.stdout.fnmatch_lines(["FAILED test_it.py::Classic::test_fails_in_one_mode?a100-bf16?*"])
    project.run("test_it.py::Classic::test_marked[t4-fp16]").assert_outcomes(passed=1)


def test_hypothesis_still_objects_to_the_users_own_fixtures(project):
    project.write("test_it.py", OTHER_STYLES)
    run = project.run("-k", "another_fixture and t4-fp16")
    run.assert_outcomes(failed=1)
    assert "function-scoped fixture" in run.stdout.str()


def test_a_wrong_marker_on_a_unittest_class_is_one_clear_error(project):
    project.write("test_it.py", OTHER_STYLES.replace("profiles=", "profile=").split("\n@marked")[0])
    run = project.run()
    run.assert_outcomes(errors=1)
    assert "Did you mean 'profiles'" in run.stdout.str()
