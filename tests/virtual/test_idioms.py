"""What the GPU tests of other libraries expect of CUDA."""

import copy

import pytest
import torch
from torch.nn import functional as F

from ampcheck import virtual_gpu
from ampcheck.virtual.limits import (
    feature_that_stopped_a_child,
    feature_that_stopped_a_test,
)


@pytest.fixture(autouse=True)
def _two_gpus():
    with virtual_gpu("a100", 2):
        yield


def test_the_current_stream_is_the_chosen_one():
    default, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() is side
        assert torch.cuda.current_stream(1) is torch.cuda.default_stream(1)
    assert torch.cuda.current_stream() is default


def test_a_generator_keeps_its_device_and_state_when_copied():
    generator = torch.Generator("cuda:1").manual_seed(3)
    copied = copy.deepcopy(generator)
    assert copied.device == torch.device("cuda:1")
    assert torch.rand(2, device=1, generator=copied).equal(
        torch.rand(2, device=1, generator=generator)
    )


def test_dlpack_keeps_the_device():
    on_gpu, on_cpu = torch.ones(2, device=1), torch.ones(2)
    assert torch.from_dlpack(on_gpu).get_device() == 1
    assert torch.from_dlpack(torch.to_dlpack(on_gpu)).get_device() == 1
    assert torch.from_dlpack(on_cpu).is_cpu


def test_the_default_tensor_type_may_be_a_cuda_one():
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    made = torch.ones(1)
    torch.set_default_tensor_type("torch.FloatTensor")
    assert (made.is_cuda, made.dtype, torch.ones(1).is_cuda) == (True, torch.float64, False)
    assert torch.get_default_device().type == "cpu"


def test_a_formatted_tensor_shows_its_device():
    assert f"{torch.ones(1).cuda()} {torch.ones(()).cuda():.1f}" == (
        "tensor([1.], device='cuda:0') 1.0"
    )


def test_a_tensor_can_be_made_in_pinned_memory():
    assert torch.ones(2, pin_memory=True).is_pinned() and not torch.ones(2).is_pinned()


@pytest.mark.parametrize(("channels", "is_exact"), [(3, True), (32, False)])
def test_a_convolution_of_an_image_does_not_use_tf32(channels, is_exact):
    image, weight = torch.randn(2, channels, 8, 8), torch.randn(8, channels, 3, 3)
    result = F.conv2d(image.cuda(), weight.cuda()).cpu()
    assert result.equal(F.conv2d(image, weight)) == is_exact


def test_an_export_is_refused_before_it_aborts_the_process():
    with pytest.raises(Exception, match="cannot simulate") as failure:
        torch.export.export(torch.nn.Linear(2, 2).cuda(), (torch.ones(2).cuda(),))
    assert "torch.export" in feature_that_stopped_a_test(failure.value)


def test_a_childs_warning_does_not_excuse_its_fault():
    output = (
        "UserWarning: Can't initialize NVML\nTraceback (most recent call last):\nRuntimeError: "
    )
    assert feature_that_stopped_a_child(f"{output}Expected all tensors on one device") is None
    assert "driver" in feature_that_stopped_a_child(f"{output}Found no NVIDIA driver")
