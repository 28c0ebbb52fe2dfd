"""What each mode does to a step, and which cases it skips."""

import pytest
from checking import assert_quiet, by_test, examine, write_model

import ampcheck

RECORDING = """
    def train_step(model, batch, optimizer, scaler):
        with torch.autocast("cuda", dtype=torch.float16):
            outer = model[0](batch[0])
            with torch.autocast("cuda", dtype=torch.float16):
                nested = batch[0] @ batch[0].T
            with torch.autocast("cuda", enabled=False):
                disabled = batch[0] @ batch[0].T
            loss = F.cross_entropy(model[2](outer), batch[1])
        seen = [outer.dtype, nested.dtype, disabled.dtype, model[0].weight.dtype]
        seen += [scaler.is_enabled(), torch.backends.cuda.matmul.allow_tf32]
        with open(__file__ + ".seen", "a") as file:
            print(*(str(each).removeprefix("torch.") for each in seen), file=file)
        return finish(loss, optimizer, scaler)
"""
NORMALISED = """
    def make_model():
        return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))

    def make_optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.5)
"""


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("fp32", "float32 float32 float32 float32 False False"),
        ("tf32", "float32 float32 float32 float32 False True"),
        ("fp16", "float16 float16 float32 float32 True False"),
        ("bf16", "bfloat16 float16 float32 float32 False False"),
        ("fp16_master", "float16 float16 float16 float32 True False"),
        ("bf16_true", "bfloat16 bfloat16 bfloat16 bfloat16 False False"),
    ],
)
def test_the_mode_decides_the_outermost_region(mode, expected, tmp_path):
    path = write_model(tmp_path, RECORDING)
    assert examine(path, mode, checks=["runs"], steps=1)["runs"].outcome == "passed"
    assert set((tmp_path / "model.py.seen").read_text().splitlines()) == {expected}


@pytest.mark.parametrize(
    ("mode", "settings"),
    [("fp32", {}), ("tf32", {}), ("fp16_master", {}), ("fp16_master", {"loss_scale": 128})],
)
def test_a_healthy_model_passes(mode, settings, tmp_path):
    verdicts = examine(write_model(tmp_path, NORMALISED), mode, **settings)
    assert_quiet(verdicts)
    if settings:
        assert set(verdicts["scaler"].series["scale"]) == {128}


def test_a_static_scale_that_always_overflows_fails(tmp_path):
    verdict = examine(write_model(tmp_path), "fp16_master", checks=["scaler"], loss_scale=2**30)
    assert verdict["scaler"].findings[0].code == "scale-never-settles"


def test_adams_epsilon_vanishes_in_fp16_true(tmp_path):
    verdict = examine(write_model(tmp_path), "fp16_true", checks=["runs"])["runs"]
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "epsilon-vanishes")
    assert "eps=1e-08" in verdict.findings[0].message
    sgd = "make_optimizer = lambda model: torch.optim.SGD(model.parameters(), lr=0.5)"
    assert_quiet(examine(write_model(tmp_path, sgd), "fp16_true"))


def test_small_updates_are_lost_in_bf16_true(tmp_path):
    slow = "make_optimizer = lambda model: torch.optim.SGD(model.parameters(), lr=1e-3)"
    verdict = examine(write_model(tmp_path, slow), "bf16_true", checks=["parity"])["parity"]
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "lost-updates")


def test_batchnorm_in_half_is_a_warning_and_master_weights_avoid_it(tmp_path):
    path = write_model(tmp_path, NORMALISED)
    (finding,) = examine(path, "fp16_true", checks=["runs"])["runs"].findings
    assert (finding.code, finding.severity, finding.module) == ("batchnorm-in-half", "warning", "1")
    assert examine(path, "fp16_master", checks=["runs"])["runs"].findings == ()


def test_a_step_for_bfloat16_is_skipped_in_fp16_unless_that_is_asked_for(tmp_path):
    step = """
        def train_step(model, batch, optimizer, scaler):
            with torch.autocast("cuda", dtype=torch.bfloat16):
                loss = compute_loss(model, batch)
            return finish(loss, optimizer, torch.amp.GradScaler(enabled=False))
    """
    path = write_model(tmp_path, step)
    tests = by_test(ampcheck.check(path, profiles="a100, cpu", checks="parity, scaler", steps=4))
    by_default, on_cpu = tests["scaler[a100-fp16]"], tests["parity[cpu-bf16]"]
    assert (by_default.outcome, "asks for bfloat16" in by_default.reason) == ("skipped", True)
    assert examine(path, checks="scaler")["scaler"].findings[0].code == "no-scaler"
    assert (on_cpu.outcome, on_cpu.reason) == ("skipped", "The step is written for CUDA.")


def test_cpu_uses_its_own_autocast_and_its_evidence_is_measured(tmp_path):
    bce = """
        def compute_loss(model, batch):
            return F.binary_cross_entropy(model(batch[0]).sigmoid(), batch[0][:, :4].sigmoid())
    """
    path = write_model(tmp_path, bce)
    on_cpu = examine(path, "bf16", "cpu")
    assert_quiet(on_cpu)
    assert on_cpu["parity"].evidence == "measured"
    assert examine(path, "bf16")["runs"].findings[0].code == "banned-op"
