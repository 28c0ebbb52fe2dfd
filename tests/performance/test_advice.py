"""Advice from the estimates: following it helps, and it never names what is on already."""

import time
from dataclasses import replace

import pytest
from checking import examine, marked_lines, write_model

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource
from ampcheck.hardware.attention import ATTENTION_BACKENDS, Attention
from ampcheck.hardware.catalog import find_profile
from ampcheck.performance.advice import for_fused_attention
from ampcheck.performance.workload import Workload

NORMED = """
    def make_model():
        return nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 1))

    def make_data():
        return [torch.randn(2, 32, 56, 56)]

    def compute_loss(model, batch):
        return model(batch).sum()

    AMPCHECK = {"batch_size": 512}
"""
GROUPED = """
    def make_model():
        return nn.Linear(64, 64)

    def make_data():
        return [torch.randn(2, 8, 1024, 64)]

    def compute_loss(model, batch):
        query = model(batch)
        key = query[:, :2].repeat_interleave(4, 1) if FIXED else query[:, :2]
        return F.scaled_dot_product_attention(query, key, key, enable_gqa=not FIXED).sum()  # fault
"""
LARGE = """
    from torch.utils.checkpoint import checkpoint_sequential

    def make_model():
        with torch.device("meta"):
            layers = [nn.Linear(8192, 8192) for _ in range(DEPTH)]
            return nn.Sequential(nn.Linear(16, 8192), *layers)

    def compute_loss(model, batch):
        if FIXED:
            return checkpoint_sequential(model, 4, batch[0], use_reentrant=False).sum()
        return model(batch[0]).sum()

    DEPTH = 8
"""


@pytest.fixture
def check(tmp_path):
    def check(name, changes, profile="h200", mode="bf16", fixed=False, **settings):
        return examine(write_model(tmp_path, changes, fixed), mode, profile, [name], **settings)[
            name
        ]

    return check


def codes(verdict):
    return {finding.code: finding for finding in verdict.findings}


def test_fp16_is_advised_where_bf16_misses_cudnns_batch_norm(check):
    bf16, fp16 = (check("speed", NORMED, mode=mode) for mode in ("bf16", "fp16"))
    gain = bf16.metrics["step_ms"] / fp16.metrics["step_ms"]
    advised = int(codes(bf16)["fp16-is-faster"].fix.rpartition(" ")[2].rstrip("%)."))
    assert advised == pytest.approx(100 * (gain - 1), abs=1)
    assert "fp16-is-faster" not in codes(fp16)


def test_attention_that_falls_back_is_located_and_its_fix_works(check, tmp_path, monkeypatch):
    older = replace(find_profile("t4"), torch_release=(2, 13))  # Later ones have a kernel for it.
    monkeypatch.setattr("ampcheck.hardware.selection.find_profile", lambda name: older)
    unfused = check("speed", GROUPED, "t4", "fp16")
    finding = codes(unfused)["attention-fallback"]
    assert "grouped queries" in finding.message and "Repeat the keys" in finding.fix
    assert finding.line in marked_lines(tmp_path / "model.py")
    fused = check("speed", GROUPED, "t4", "fp16", fixed=True)
    assert "attention-fallback" not in codes(fused)
    assert fused.metrics["step_ms"] < unfused.metrics["step_ms"] / 2


@pytest.mark.parametrize(
    ("profile", "details", "remedy"),
    [
        ("h200", {"has_mask": True, "strided_mask": True}, "Call .contiguous() on attn_mask."),
        ("t4", {"head_size": 20}, "Use a head size of 24."),
        ("a100", {"enabled": frozenset({"math"})}, "Leave the choice of the backend to PyTorch."),
        ("k80", {"grouped": True}, "Use another dtype, or a newer GPU."),
    ],
)
def test_the_remedy_for_attention_is_the_one_that_it_needs(profile, details, remedy):
    call = Attention("float16", 64, False, frozenset(ATTENTION_BACKENDS))._replace(**details)
    assert for_fused_attention(call, find_profile(profile))[1] == remedy


def test_checkpointing_is_advised_only_until_it_is_on(check):
    without, with_it = (
        check("memory", LARGE, fixed=fixed, batch_size=2**16, max_memory_mib=100).findings[0].fix
        for fixed in (False, True)
    )
    assert "checkpointing" in without and "checkpointing" not in with_it


def test_a_step_that_does_not_fit_is_told_that_sharding_would(check):
    model = LARGE + "    DEPTH = 64"
    replicated = check("memory", model, "a100", world_size=4)
    assert replicated.outcome == "failed" and "with DDP's buckets" in replicated.reason
    assert 'sharding = "fsdp") over 4 GPUs' in replicated.findings[0].fix
    assert "checkpointing" not in replicated.findings[0].fix  # Its activations are tiny.
    sharded = check("memory", model, "a100", world_size=4, sharding="fsdp")
    assert sharded.outcome == "passed" and "4 ranks under FSDP" in sharded.reason


def test_16_bit_weights_are_named_as_the_baseline(check):
    halved = """
    def make_model():
        with torch.device("meta"):
            return nn.Sequential(nn.Linear(16, 4096), nn.Linear(4096, 4096)).bfloat16()

    def compute_loss(model, batch):
        return model(batch[0].bfloat16()).sum()
    """
    verdict = check("speed", halved, batch_size=2**16)
    assert verdict.outcome == "xfailed" and "compute in bfloat16 already" in verdict.reason
    assert "in plain bfloat16" in verdict.reason and "without AMP" not in verdict.reason


def test_an_estimates_error_is_its_own(check):
    recorded, other = (check("speed", LARGE, name, batch_size=2**12) for name in ("h200", "l4"))
    assert recorded.metrics["estimate_error"] < other.metrics["estimate_error"]
    assert f"±{recorded.metrics['estimate_error']:.0%}" in recorded.reason


def test_one_stall_does_not_make_a_loader_slow(tmp_path, monkeypatch):
    data = """
        def make_data():
            for index in range(100):
                if index == 3:
                    import time
                    time.sleep(0.5)
                yield torch.zeros(32, 16), torch.zeros(32).long()
    """
    clock = [0.0]
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.append(clock[-1] + seconds))
    monkeypatch.setattr("ampcheck.performance.workload.perf_counter", lambda: clock[-1])
    workload = Workload(ModuleSource(path=write_model(tmp_path, data)), Settings())
    assert workload.loader_ms() == 0 and len(clock) > 1


def test_a_model_that_is_only_served_gets_no_advice_on_training(tmp_path):
    path = write_model(tmp_path, LARGE + "    del compute_loss")
    path.write_text(
        f"{path.read_text()}\ndef compute_outputs(model, batch): return model(batch[0])"
    )
    verdict = examine(path, "bf16", "h200", ["memory"], batch_size=2**16, max_memory_mib=100)
    fix = verdict["memory"].findings[0].fix
    assert fix == "Use a smaller batch or 16-bit weights in place of autocast."


@pytest.mark.parametrize(("device", "is_known"), [("cpu", True), ("cuda", False)])
def test_a_loader_is_timed_without_the_virtual_gpus_own_cost(tmp_path, device, is_known):
    data = f"""
        class Rows(torch.utils.data.Dataset):
            def __getitem__(self, index):
                import pathlib
                pathlib.Path({str(tmp_path)!r}, "modes").write_text(
                    str(torch._C._len_torch_dispatch_stack())
                )
                return torch.ones(16, device="{device}"), 0

        def make_data():
            return torch.utils.data.DataLoader(Rows(), 2, sampler=range(8), pin_memory={is_known})
    """
    workload = Workload(ModuleSource(path=write_model(tmp_path, data)), Settings())
    with workload.on(find_profile("t4")):
        assert (workload.loader_ms() is not None) == is_known
    assert (tmp_path / "modes").read_text() == "0"
