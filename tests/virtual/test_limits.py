"""Which errors are put down to the simulator, and which to the code that it runs."""

import pytest
import torch

from ampcheck import virtual_gpu
from ampcheck.virtual.limits import unsimulated_feature


def raised_in(filename):
    with pytest.raises(ZeroDivisionError) as caught:
        exec(compile("1 / 0", filename, "exec"))
    return caught.value


@pytest.mark.parametrize(
    ("filename", "feature"),
    [
        ("/env/lib/site-packages/triton/runtime/jit.py", "a Triton kernel"),
        ("/env/lib/site-packages/torch/utils/cpp_extension.py", "a CUDA extension"),
        ("/env/lib/site-packages/deepspeed/__init__.py", "DeepSpeed"),
        ("/env/lib/site-packages/transformer_engine/common/__init__.py", "Transformer Engine"),
        ("/env/lib/site-packages/tritonclient/http.py", None),
        ("/home/me/triton/model.py", None),
        ("/home/me/cupy.py", None),
    ],
)
def test_only_an_installed_package_is_beyond_the_simulator(filename, feature):
    assert unsimulated_feature(raised_in(filename)) == feature


def test_a_profiler_records_the_cpu_and_asks_nothing_of_a_driver(capfd):
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with virtual_gpu("t4"), torch.profiler.profile(activities=activities) as profile:
        torch.ones(4, device="cuda").sum()
    assert "aten::sum" in {event.name for event in profile.events()}
    assert "CUDA" not in capfd.readouterr().err
