"""Detection reads only torch.cuda's queries, so the virtual GPU can stand in for a card."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ampcheck import virtual_gpu
from ampcheck.errors import InputError
from ampcheck.hardware.catalog import all_profiles, find_profile
from ampcheck.hardware.detect import detect_gpu, why_no_gpu
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.selection import select_profiles
from ampcheck.hardware.support import unsupported, why_no_estimates

pytestmark = pytest.mark.usefixtures("virtual_gpus_are_detected")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def chosen(*names, require_gpu=False):
    return [(p.name, p.real, named) for p, named in select_profiles(names, require_gpu)]


@pytest.mark.parametrize("name", ["k80", "v100", "t4", "a100_80gb", "rtx5090"])
def test_a_known_card_gets_its_profile(name):
    profile = find_profile(name)
    with virtual_gpu(profile):
        assert detect_gpu() == replace(profile, real=True, usable_memory=1.0)
        assert why_no_gpu() == ""


def test_the_installed_cudnn_is_read():
    with virtual_gpu("v100_cudnn7"):
        assert detect_gpu().cudnn == (7, 2, 1)


def test_the_card_with_most_free_memory_wins():
    with virtual_gpu("t4", count=3):
        held = [torch.empty(1000, device=f"cuda:{index}") for index in (0, 2)]
        assert detect_gpu().device_index == 1
        del held


def test_the_card_that_the_users_objects_are_on_wins_over_a_freer_one():
    with virtual_gpu("t4", count=3):
        held = torch.empty(1000, device="cuda:2")
        profiles = select_profiles(["detected", "a100", "cpu"], gpu_index=held.device.index)
    assert [profile.device_index for profile, _ in profiles] == [2, 2, 0]


@pytest.mark.parametrize("error", [RuntimeError, AssertionError, OSError])
@pytest.mark.parametrize(
    "query", ["is_available", "device_count", "get_device_properties", "mem_get_info"]
)
def test_whatever_torch_raises_becomes_the_reason_for_no_gpu(query, error):
    with virtual_gpu("t4"), mock.patch(f"torch.cuda.{query}", side_effect=error("it fell off")):
        assert detect_gpu() is None
        assert "it fell off" in why_no_gpu()


def test_a_card_is_usable_although_cudnn_refuses_its_neighbour():
    with virtual_gpu("t4"), mock.patch("torch.backends.cudnn.version", side_effect=RuntimeError):
        assert detect_gpu().cudnn == find_profile("t4").cudnn


def test_an_unknown_card_is_scaled_from_its_relative():
    relative = find_profile("rtx3090")
    card = replace(relative, device_name="NVIDIA GeForce RTX 3060", multiprocessors=28)
    with virtual_gpu(card):
        found = detect_gpu()
    assert (found.name, found.capability, found.real) == ("rtx3060", (8, 6), True)
    assert found.tensor_tflops == pytest.approx(71 * 28 / 82)


def test_an_unknown_gtx_16xx_has_no_tensor_cores():
    card = replace(find_profile("rtx2060super"), device_name="NVIDIA GeForce GTX 1650")
    with virtual_gpu(card):
        assert not detect_gpu().has_tensor_cores


@pytest.mark.parametrize(
    ("built", "usable"),
    [(["sm_75", "sm_80"], False), (["sm_60"], True), (["sm_50"], False), (["compute_50"], True)],
)
def test_a_card_that_torch_has_no_kernels_for_is_not_usable(built, usable):
    with virtual_gpu("gtx1080ti"), mock.patch("torch.cuda.get_arch_list", lambda: built):
        assert (detect_gpu() is not None) == usable
        assert ("compute capability 6.1" in why_no_gpu()) != usable


def test_without_a_gpu_the_default_is_cpu_and_three_simulated(no_gpu):
    simulated = [(name, False, False) for name in ("gtx1080ti", "t4", "a100")]
    assert chosen() == [("cpu", True, True), *simulated]
    assert chosen("detected") == [("cpu", True, True)]
    assert chosen("T4, a100", "t4") == [("t4", False, True), ("a100", False, True)]


def test_requiring_a_gpu_says_why_there_is_none(no_gpu):
    with pytest.raises(InputError, match=r"none is usable: torch .*(without CUDA|no CUDA device)"):
        chosen("t4", require_gpu=True)


def test_the_card_at_hand_is_measured_under_any_name():
    with virtual_gpu("t4"):
        assert chosen(require_gpu=True) == chosen("t4", "detected") == [("t4", True, True)]
        everything = chosen("all")
    assert len(everything) == len(all_profiles())
    assert [name for name, real, _ in everything if real] == ["cpu", "t4"]


def test_two_profiles_cannot_share_a_name(tmp_path, no_gpu):
    (tmp_path / "t4.toml").write_text('extends = "t4"\nmemory_gib = 8')
    with pytest.raises(InputError, match="Two profiles are called 't4'"):
        chosen("t4", str(tmp_path / "t4.toml"))


def test_a_rocm_card_is_never_taken_for_the_nvidia_card_of_its_capability(monkeypatch):
    card = SimpleNamespace(
        name="AMD Instinct MI210",
        gcnArchName="gfx90a:sramecc+:xnack-",
        major=9,
        minor=0,
        total_memory=64 * 2**30,
        multi_processor_count=104,
    )
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with virtual_gpu("h100"), mock.patch("torch.cuda.get_device_properties", lambda index: card):
        found = detect_gpu()
    assert (found.name, found.real, found.tensor_tflops) == ("amdinstinctmi210", True, 0)
    assert "gfx90a) runs ROCm" in why_no_estimates(found)
    assert unsupported(found, MODES["tf32"]) and not unsupported(found, MODES["bf16"])
