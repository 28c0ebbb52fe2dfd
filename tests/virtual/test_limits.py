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
        ("/env/lib/site-packages/triton/runtime/interpreter.py", "a Triton kernel"),
        ("/env/lib/site-packages/triton/runtime/autotuner.py", None),
        ("/env/lib/site-packages/torch/utils/cpp_extension.py", "a CUDA extension"),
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


def test_aids_for_profiling_and_offloading_do_no_harm():
    with virtual_gpu("t4"):
        torch.cuda.cudart().cudaProfilerStart()
        torch.cuda.set_sync_debug_mode("warn")
        weight = torch.ones(2, 2, device="cuda", requires_grad=True)
        with torch.autograd.profiler.emit_nvtx(), torch.autograd.graph.save_on_cpu(pin_memory=True):
            (weight @ weight).sum().backward()
        torch.cuda.profiler.stop()
        assert weight.grad.is_cuda and weight.grad.tolist() == [[4, 4], [4, 4]]


@pytest.mark.skipif(bool(torch.version.cuda), reason="CUDA builds have these parts.")
@pytest.mark.parametrize("name", ["memory_snapshot", "temperature"])
def test_a_part_of_cuda_that_is_missing_is_not_the_users_fault(name):
    with virtual_gpu("t4"), pytest.raises((AttributeError, ImportError, RuntimeError)) as caught:
        getattr(torch.cuda, name)()
    assert unsimulated_feature(caught.value)


def test_flash_attention_is_named_where_transformers_is_asked_for_it():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    with virtual_gpu("a100"), pytest.raises(ImportError) as caught:
        transformers.AutoModel.from_config(config, attn_implementation="flash_attention_2")
    assert unsimulated_feature(caught.value) == "the flash-attn package"
