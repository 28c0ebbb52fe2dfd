"""`pytest --ampcheck` and `nox -s gpu` on the detected card."""

import json

import pytest
from checking import write_model

MEMORY_AND_NUMERIC = "runs or parity or gradients or scaler or memory"


def results_in(folder):
    return json.loads((folder / "report.json").read_text())["results"]


@pytest.mark.parametrize(
    ("cards", "visible"), [(4, "2,3,0,1"), pytest.param(1, None, marks=pytest.mark.slow)]
)
def test_a_healthy_module_is_measured_on_the_freest_card(python, tmp_path, cards, visible):
    model = write_model(
        tmp_path,
        f"""
        import os

        assert os.environ.get("CUDA_VISIBLE_DEVICES") == {visible!r}
        """,
    )
    options = [f"--ampcheck={model}", "--ampcheck-steps=4", "--ampcheck-json=report.json"]
    machine = {"STUB_GPUS": cards, "STUB_FREE_MIB": "2000 1000 80000 70000"}
    python("-m", "pytest", *options, "-k", MEMORY_AND_NUMERIC, **machine)
    passed = [each for each in results_in(tmp_path) if each["outcome"] == "passed"]
    assert {each["check"] for each in passed} == set(MEMORY_AND_NUMERIC.split(" or "))
    assert {(each["profile"], each["evidence"]) for each in passed} == {("h100", "measured")}


@pytest.mark.slow
@pytest.mark.parametrize("old_card", [0, 1])
def test_a_card_that_cudnn_refuses_does_not_stop_its_neighbour(python, tmp_path, old_card):
    options = [
        "--ampcheck-steps=3",
        "--ampcheck-profile=t4,detected",
        "--ampcheck-json=report.json",
    ]
    machine = {"STUB_GPUS": 2, "STUB_PASCAL": old_card}
    python("-m", "pytest", f"--ampcheck={write_model(tmp_path)}", *options, "-kruns", **machine)
    passed = {each["profile"] for each in results_in(tmp_path) if each["outcome"] == "passed"}
    assert passed == {"t4", "h100"}


@pytest.mark.slow
def test_the_gpu_session_passes_a_healthy_example_and_fails_a_broken_one(python, pytestconfig):
    session = ["-m", "nox", "-s", "gpu", "--"]
    options = ["--ampcheck-steps=4", "--ampcheck-mode=fp16", "-k", MEMORY_AND_NUMERIC]
    machine = {"cwd": pytestconfig.rootpath, "STUB_GPUS": 1}
    output = python(*session, "examples/digits.py", *options, **machine)
    assert "5 passed" in output and "measured" in output and "tests/gpu" in output
    output = python(*session, "examples/style_broken.py", *options, **machine, status=1)
    assert "style_broken.py:13" in output and "(measured" in output
