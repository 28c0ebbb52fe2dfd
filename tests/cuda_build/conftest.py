"""Tests of the path for real GPUs, on torch's CUDA build and the stub driver. No GPU takes part.

nox -s stub
STUB_GPUS=4 python tests/stub_driver/run.py -m pytest tests/cuda_build
"""

import os
import subprocess
import sys

import pytest
import torch

from ampcheck.hardware.visibility import ORDER, VISIBLE


@pytest.fixture(autouse=True)
def _on_four_stub_cards():
    if os.environ.get("STUB_GPUS") != "4" or torch.cuda.device_count() != 4:
        pytest.fail("These tests need four cards on the stub driver: run nox -s stub.")


@pytest.fixture
def python(tmp_path):
    """Runs Python in a new process, in which CUDA has not started, and returns its output.

    Keywords are environment variables. The process must exit with `status`.
    """

    def run(*arguments, status=0, cwd=tmp_path, **variables):
        inherited = {k: v for k, v in os.environ.items() if k not in (VISIBLE, ORDER)}
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=inherited | {"COLUMNS": "200"} | {k: str(v) for k, v in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    return run
