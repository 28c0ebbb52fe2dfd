"""The virtual GPU's memory: its limit and its statistics."""

import pytest
import torch

from ampcheck import virtual_gpu
from ampcheck.hardware.catalog import find_profile
from ampcheck.virtual.gpu import open_device


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**40, device="cuda"),
        lambda: torch.zeros(17 * 2**28, device="cuda"),
        lambda: torch.ones(1, device="cuda").repeat(2**42),
    ],
)
def test_more_than_the_card_holds_is_out_of_memory(allocate):
    with virtual_gpu("t4"):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            allocate()
        assert torch.cuda.memory_stats()["num_ooms"] == 1
        assert torch.cuda.max_memory_allocated() < 1024


def test_live_tensors_add_up_to_the_limit_of_each_card():
    with virtual_gpu("t4", 2):
        torch.cuda.set_per_process_memory_fraction(5000 / torch.cuda.mem_get_info()[1])
        held = torch.ones(1000, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            held + 1
        assert held.to("cuda:1").add(1).sum() == 2000
        del held
        assert torch.ones(1000, device="cuda").sum() == 1000


def test_the_runs_of_a_check_have_no_limit():
    with open_device(find_profile("t4")):
        torch.cuda.set_per_process_memory_fraction(1e-9)
        assert torch.ones(1000, device="cuda").sum() == 1000


def test_the_statistics_have_torchs_keys():
    with virtual_gpu("t4"):
        torch.ones(100, device="cuda")
        kept = torch.ones(10, device="cuda")
        statistics = torch.cuda.memory_stats()
        figures = ["current", "peak", "allocated", "freed"]
        assert [statistics[f"allocated_bytes.all.{f}"] for f in figures] == [40, 400, 440, 400]
        assert statistics["allocation.all.current"] == 1
        assert torch.accelerator.memory_allocated() == kept.nbytes
        assert "Allocated memory" in torch.cuda.memory_summary()  # It reads most of the keys.
