"""The `gpu` session, in a user's noxfile."""

import sys

import pytest


@pytest.fixture
def nox(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.model()
    project.write("noxfile.py", "from ampcheck.nox import gpu")
    return lambda *words: project.pytester.run(sys.executable, "-m", "nox", "-s", "gpu", *words)


def test_with_no_gpu_it_fails_clearly_in_the_users_own_environment(nox, project):
    run = nox("--", "model", "-k", "runs")
    assert run.ret != 0
    assert f"{sys.executable} -m pytest --ampcheck=model --ampcheck-require-gpu" in run.stderr.str()
    assert "A GPU is required" in run.stdout.str() + run.stderr.str()
    assert not list(project.path.glob(".nox/gpu*"))


def test_it_asks_what_to_check(nox):
    run = nox()
    assert run.ret != 0
    assert "nox -s gpu -- my_model" in run.stderr.str()
