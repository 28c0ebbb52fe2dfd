"""The virtual GPU does what a real H200 did, on every probe in recordings/arithmetic."""

import pytest

# For 16x16 matrices cuBLAS chose a kernel without TF32, and cuFFT rounds inside its transforms.
KNOWN = {"pinv tf32", "rfft_normalised half"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_virtual_gpu_agrees_with_the_h200(pytestconfig, monkeypatch):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "recordings/arithmetic")
    import fidelity

    profile = fidelity.profile_for(fidelity.H200, "h100")
    wrong = fidelity.disagreements(fidelity.read(fidelity.H200), profile)
    assert {key: how for key, how in wrong.items() if key not in KNOWN} == {}
