"""Where tensors are, and what CUDA allows between devices."""

import copy
import gc
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ampcheck import virtual_gpu


@pytest.fixture(autouse=True)
def two_gpus():
    with virtual_gpu("a100", count=2):
        yield


def gpu(*shape, index=0):
    return torch.ones(shape, device=f"cuda:{index}")


def loaded(tensor, **options):
    torch.save(tensor, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def made_inside(context):
    with context:
        return torch.ones(1, device=None if isinstance(context, torch.device) else "cuda")


PLACES = {
    "cpu": [
        lambda: torch.ones(2),
        lambda: gpu(2).cpu(),
        lambda: gpu(2).type(torch.FloatTensor),
        lambda: torch.zeros_like(gpu(2), device="cpu"),
        lambda: torch.tensor([gpu().sum(), gpu().sum()]),
        lambda: torch.arange(gpu().long()),
        lambda: torch.ones(2).copy_(gpu(2)),
        lambda: loaded(gpu(2), map_location="cpu"),
        lambda: pack_padded_sequence(gpu(3, 2, 1), [3, 1]).batch_sizes,
        lambda: pad_packed_sequence(pack_padded_sequence(gpu(3, 2, 1), [3, 1]))[1],
    ],
    "cuda:0": [
        lambda: torch.tensor([1.0], device="cuda"),
        lambda: torch.as_tensor([1.0], device=0),
        lambda: torch.ones(2).type_as(gpu(2)),
        lambda: torch.cuda.FloatTensor([1.0]),
        lambda: gpu(2).new_tensor([1.0]),
        lambda: gpu(2, 2)[0].T,
        lambda: gpu(2) * torch.tensor(2.0),
        lambda: gpu(3)[torch.tensor([0, 2])],
        lambda: F.one_hot(gpu(2).long()),
        lambda: gpu(2, 2).to_sparse().coalesce().values(),
        lambda: torch.randn(2, device="cuda", generator=torch.Generator("cuda")),
        lambda: torch.func.vmap(torch.sin)(gpu(2, 2)),
        lambda: made_inside(torch.device("cuda")),
    ],
    "cuda:1": [
        lambda: gpu(2).to("cuda:1") + gpu(2, index=1),
        lambda: copy.deepcopy(gpu(2, index=1)),
        lambda: loaded(gpu(2, index=1)),
        lambda: loaded(torch.ones(2), map_location="cuda:1"),
        lambda: nn.Linear(2, 2).cuda(1).weight,
        lambda: made_inside(torch.cuda.device(1)),
    ],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("place", "make"), [(p, m) for p, makers in PLACES.items() for m in makers]
)
def test_a_tensor_is_where_cuda_would_put_it(place, make):
    assert make().device == torch.device(place)


@pytest.mark.parametrize(
    "mix",
    [
        lambda: gpu(2) + torch.ones(2),
        lambda: gpu(2) + gpu(2, index=1),
        lambda: torch.ones(2) * gpu(),
        lambda: torch.tensor(0.0).add_(gpu()),
        lambda: torch.stack([gpu(), torch.tensor(1.0)]),
        lambda: torch.ones(2)[gpu(1).long()],
        lambda: nn.Linear(2, 2).cuda()(torch.ones(2)),
        lambda: nn.Embedding(2, 2).cuda()(torch.tensor([0])),
        lambda: nn.LSTM(2, 2).cuda()(gpu(1, 2), (torch.ones(1, 2),) * 2),
        lambda: F.scaled_dot_product_attention(*[gpu(1, 2, 8)] * 3, torch.ones(2, 2).bool()),
        lambda: pack_padded_sequence(gpu(3, 2, 1), gpu(2).long()),
        lambda: gpu(2).numpy(),
        lambda: gpu(2, index=2),
    ],
)
def test_what_cuda_refuses_raises(mix):
    with pytest.raises((RuntimeError, TypeError), match=r"cuda:[0-2]|indices should be"):
        mix()


def test_a_move_copies_and_a_move_in_place_does_not():
    on_cpu = torch.ones(2)
    on_gpu = torch.as_tensor(on_cpu, device="cuda").add_(1)
    assert (on_cpu.tolist(), on_cpu.is_cuda, on_gpu.tolist()) == ([1, 1], False, [2, 2])
    assert on_gpu.to("cuda") is on_gpu


def test_saving_a_tensor_leaves_it_where_it_was():
    loaded(tensor := gpu(2))
    gc.collect()
    assert tensor.is_cuda


def test_a_tensor_prints_its_device():
    assert repr(gpu(2, index=1)) == "tensor([1., 1.], device='cuda:1')"


def test_gradients_flow_back_across_devices():
    first, second = nn.Linear(2, 2).cuda(0), nn.Linear(2, 1).cuda(1)
    hidden, seen = first(gpu(3, 2)), []
    hidden.register_hook(lambda gradient: seen.append((gradient * hidden).device))
    second(hidden.to(1)).sum().backward()
    assert [str(each) for each in (*seen, second.weight.grad.device)] == ["cuda:0", "cuda:1"]
    parameters = [*first.parameters(), *second.parameters()]
    nn.utils.clip_grad_norm_(parameters, 0.1)
    assert nn.utils.get_total_norm([p.grad for p in parameters]).item() == pytest.approx(0.1, 1e-4)


def test_data_parallel_gives_the_gradients_of_one_gpu():
    model, x = nn.Linear(4, 2).cuda(), torch.randn(6, 4).cuda()
    devices = []
    model.register_forward_pre_hook(lambda module, inputs: devices.append(str(inputs[0].device)))
    (together,) = torch.autograd.grad(model(x).square().sum(), model.weight)
    (apart,) = torch.autograd.grad(nn.DataParallel(model)(x).square().sum(), model.weight)
    assert sorted(devices) == ["cuda:0", "cuda:0", "cuda:1"]
    assert torch.allclose(apart, together, atol=1e-5)
