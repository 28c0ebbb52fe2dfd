"""CUDA graphs on the virtual GPU, and in the checks."""

import pytest
import torch
from torch import nn

from ampcheck import virtual_gpu


@pytest.fixture(autouse=True)
def gpu():
    with virtual_gpu("a100"):
        yield


def test_a_capture_changes_nothing_and_each_replay_reads_its_inputs_again():
    x, total = torch.ones(3, device="cuda"), torch.zeros(3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        doubled = 2 * x + torch.zeros(3, device="cuda")
        total += doubled[:1]
    assert total.tolist() == [0] * 3 and not torch.cuda.is_current_stream_capturing()
    for value in 2, 5:
        x.fill_(value)
        graph.replay()
    assert (doubled.tolist(), total.tolist(), doubled.is_cuda) == ([10] * 3, [14] * 3, True)


def test_a_captured_step_trains_as_the_plain_one_at_the_captured_rate():
    batches = torch.randn(4, 8, 4, device="cuda")

    def train(is_graphed):
        torch.manual_seed(0)
        model = nn.Linear(4, 2).cuda()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), batches[0].clone()

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                model(x).square().mean().backward()
            optimizer.step()

        if is_graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            optimizer.param_groups[0]["lr"] = 0.0
        for batch in batches:
            x.copy_(batch)
            graph.replay() if is_graphed else step()
        return model.weight

    assert train(True).equal(train(False))


def test_reading_a_value_in_a_capture_raises():
    x = torch.ones((), device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.item()


@pytest.mark.parametrize("shapes", [[(2, 2), (2, 2)], [(2, 2), (2,)], [(2,)] * 2, [(3, 2, 2)] * 2])
def test_integers_have_no_matmul(shapes):
    left, right = (torch.ones(shape, dtype=torch.long) for shape in shapes)
    assert (left @ right).max() == 2
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        left.cuda() @ right.cuda()


def test_integers_have_no_convolution_and_int_mm_needs_17_rows():
    ones = torch.ones(24, 8, dtype=torch.int8, device="cuda")
    assert torch._int_mm(ones, ones[:8]).max() == 8
    with pytest.raises(RuntimeError, match="greater than 16"):
        torch._int_mm(ones[:16], ones[:8])
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        torch.conv1d(ones[None].long(), ones[None].long())
