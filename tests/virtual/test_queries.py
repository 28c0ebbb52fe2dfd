"""What `torch.cuda` answers, and that torch is left as it was found."""

import inspect
import runpy
import threading

import pytest
import torch

from ampcheck import virtual_gpu
from ampcheck.errors import InputError
from ampcheck.hooks import private


def test_queries_answer_from_the_profile():
    with virtual_gpu("t4", count=2):
        assert torch.cuda.is_available() and torch.accelerator.is_available()
        assert (torch.cuda.device_count(), torch.cuda.get_device_name()) == (2, "Tesla T4")
        assert torch.cuda.get_device_capability(1) == (7, 5)
        assert torch.cuda.is_bf16_supported()
        assert not torch.cuda.is_bf16_supported(including_emulation=False)
    with virtual_gpu("v100_cudnn7"):
        assert torch.backends.cudnn.version() // 100 == 72


def test_memory_statistics_follow_live_tensors():
    with virtual_gpu("t4"):
        x = torch.ones(1000, device="cuda")
        (x + 1).view(10, 100)
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4000, 8000)
        del x
        torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_allocated() == 0


def fingerprint():
    owners = [torch, torch._C, torch.cuda, torch.accelerator, torch.autograd, torch.serialization]
    owners += [torch.backends.cudnn, torch.nn.parallel.comm, threading.Thread, torch.UntypedStorage]
    kernels = [torch._C._dispatch_dump(f"aten::{op}") for op in ("mm", "dropout", "lstm.input")]
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    keys = str(torch._C._dispatch_tls_local_include_set())
    return [dict(vars(owner)) for owner in owners], kernels, modes, keys


def test_torch_is_left_as_found_even_after_an_error():
    with virtual_gpu("t4"):
        pass  # Lets torch finish its lazy imports.
    before = fingerprint()
    with pytest.raises(ZeroDivisionError), virtual_gpu("t4"):
        kept = torch.ones(2, device="cuda")
        raise ZeroDivisionError
    assert fingerprint() == before
    assert (kept + torch.ones(2)).device.type == "cpu"


def test_bad_arguments_are_named():
    for arguments, message in [
        (["t5"], "t4"),
        (["cpu"], "profile of a GPU"),
        (["t4", 0], "1 or more"),
    ]:
        with pytest.raises(InputError, match=message), virtual_gpu(*arguments):
            pass


def test_an_untested_torch_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.1.0+cpu")
    with pytest.warns(UserWarning, match=r"tested with torch 2\.9 to 2\.16"), virtual_gpu("t4"):
        pass


def test_a_torch_without_the_private_apis_gets_a_clear_error(monkeypatch):
    monkeypatch.delattr(torch._C, "_IncludeDispatchKeyGuard")
    with pytest.raises(InputError, match=r"lacks torch\._C\._IncludeDispatchKeyGuard"):
        runpy.run_path(private.__file__)


def test_scripts_and_trainer_find_a_version_of_cuda_on_the_cpu_build_too():
    allows_tf32 = pytest.importorskip("transformers").utils.is_torch_tf32_available
    before = dict(vars(torch.version))
    with virtual_gpu("a100"):
        assert int(torch.version.cuda.split(".")[0]) >= 11
        assert inspect.unwrap(allows_tf32)()  # Past its cache.
    assert vars(torch.version) == before


def test_torchao_quantizes_to_fp8_on_a_card_that_has_it_and_on_no_other():
    quantization = pytest.importorskip("torchao.quantization")
    config = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow()
    )

    def error_of_quantized():
        model = torch.nn.Sequential(torch.nn.Linear(32, 32)).to("cuda", torch.bfloat16)
        x = torch.randn(16, 32, device="cuda", dtype=torch.bfloat16)
        exact = model(x)
        quantization.quantize_(model, config)
        return ((model(x) - exact).norm() / exact.norm()).item()

    with virtual_gpu("h100"), torch.no_grad():
        assert 0.01 < error_of_quantized() < 0.1
    with (
        virtual_gpu("a100"),
        torch.no_grad(),
        pytest.raises((AssertionError, RuntimeError), match=r"8\.9"),
    ):
        error_of_quantized()
