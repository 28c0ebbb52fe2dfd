import pytest
import torch

pytest.register_assert_rewrite("checking", "recording")

# Importing torch's test lists, the oracles, would freeze torch.backends' switches for all tests.
torch.backends.disable_global_flags = lambda: None


@pytest.fixture(autouse=True)
def _outside_xdist(monkeypatch):
    """A pytest run that a test starts is no worker, and pytest-benchmark would take it for one."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


@pytest.fixture
def virtual_gpus_are_detected(monkeypatch):
    """Lets a virtual GPU stand in for a real one. Detection otherwise passes over it."""
    monkeypatch.setattr("ampcheck.virtual.queries.Properties.is_virtual", False)
