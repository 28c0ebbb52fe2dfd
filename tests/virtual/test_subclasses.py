"""Tensors that wrap other tensors: they are where their contents are, and round as those do."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor

from ampcheck import virtual_gpu
from ampcheck.hooks.patching import unobserved

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def gpu():
    with virtual_gpu("h100"):
        yield


@pytest.fixture
def one_rank():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_wrapper_moves_with_its_contents_and_leaves_the_original():
    on_cpu = TwoTensor(torch.ones(2), torch.ones(2))
    moved = on_cpu.cuda()
    assert [t.is_cuda for t in (moved, moved.b, moved * 2, on_cpu, on_cpu.b)] == [1, 1, 1, 0, 0]
    with pytest.raises(RuntimeError, match="at least two devices"):
        moved + torch.ones(2)


def test_cudas_rules_apply_inside_a_wrapper():
    ones = torch.ones(1024, 2, dtype=torch.bfloat16, device="cuda")
    assert TwoTensor(ones, ones.clone()).cumsum(0).b.max() == 256


def test_ampchecks_own_arithmetic_can_read_a_wrapper():
    pair = TwoTensor(torch.ones(2), torch.ones(2)).cuda()
    with unobserved():
        assert pair.sum().item() == 2


def test_a_sharded_model_trains(one_rank):
    model, x = nn.Linear(8, 2).cuda(), torch.randn(4, 8).cuda()
    fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer, before = torch.optim.SGD(model.parameters(), 0.5), model.bias.full_tensor().clone()
    (output := model(x)).sum().backward()
    optimizer.step()
    assert (output.dtype, model.bias.grad.to_local().device) == (torch.bfloat16, x.device)
    assert torch.allclose(model.bias.full_tensor(), before - 2)


def test_jagged_attention_stays_within_each_sequence():
    def attend(x):
        with torch.autocast("cuda"):
            heads = layer(x).unflatten(-1, (2, 8)).transpose(1, 2)
            return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    layer, sequences = nn.Linear(16, 16).cuda(), [torch.randn(3, 16), torch.randn(5, 16)]
    nested = torch.nested.nested_tensor(sequences, layout=torch.jagged)
    together = attend(nested.cuda()).transpose(1, 2).values()
    apart = torch.cat([attend(each[None].cuda())[0].transpose(0, 1) for each in sequences])
    assert together.is_cuda and not nested.offsets().is_cuda
    torch.testing.assert_close(together, apart)
    gradients = [torch.autograd.grad(each.sum(), layer.weight)[0] for each in (together, apart)]
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0.01)


def test_torchaos_quantised_weights_and_optimizer_state():
    quantization = pytest.importorskip("torchao.quantization")
    from torchao.optim import AdamW8bit

    frozen, trained = nn.Sequential(nn.Linear(128, 128)), nn.Linear(128, 128).cuda()
    quantization.quantize_(frozen, quantization.Int8WeightOnlyConfig())
    optimizer = AdamW8bit(trained.parameters())
    trained(frozen.cuda()(torch.randn(4, 128).cuda())).sum().backward()
    optimizer.step()
    assert frozen[0].weight.is_cuda and optimizer.state[trained.weight]["exp_avg"].is_cuda
