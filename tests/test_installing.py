"""Installed outside the checkout, ampcheck finds its profiles, its template and its types."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from checking import write_model

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def built(kind, folder):
    python("-m", "build", f"--{kind}", "--outdir", folder, ROOT)
    return next(folder.iterdir())


@pytest.mark.parametrize(
    "kind", ["wheel", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("sdist", "git"))]
)
def test_the_main_job_runs_from_an_installed_copy(kind, tmp_path):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    origin = f"git+{ROOT.as_uri()}" if kind == "git" else built(kind, tmp_path / "dist")
    home = tmp_path / "site-packages"
    python("-m", "pip", "install", "--no-deps", "--target", home, origin)
    assert (home / "ampcheck/py.typed").exists()
    assert (home / "ampcheck/profiles/t4.toml").exists()
    assert not list(home.rglob("stub_driver"))
    assert (home / "ampcheck/diagnosis/amp_fix.py.jinja").exists()

    model = write_model(tmp_path, f"import ampcheck\nassert {str(home)!r} in ampcheck.__file__")
    options = ["--ampcheck-profile=t4", "--ampcheck-steps=3", "--ampcheck-html=report.html"]
    environment = os.environ | {"PYTHONPATH": str(home)}
    python("-m", "pytest", f"--ampcheck={model}", *options, cwd=tmp_path, env=environment)
    assert "<svg" in (tmp_path / "report.html").read_text()
