"""No choice of checks, no `ignore` and no guard in the step turns a fault into a pass."""

from dataclasses import replace

import pytest
import torch
from checking import assert_fault, assert_quiet, by_test, examine, marked_lines, write_model

import ampcheck
from ampcheck.hardware.catalog import find_profile

RARE_OVERFLOW = """
    def make_data():
        inputs = torch.randn(6, 32, 16)
        inputs[3, 0] *= 1 if FIXED else 1e6
        return [(x, x[:, :4].argmax(1)) for x in inputs]

    def make_model():
        return nn.Sequential(nn.Linear(16, 32, bias=False), nn.LayerNorm(32), nn.Linear(32, 4))

    def train_step(model, batch, optimizer, scaler):
        with torch.autocast("cuda"):
            logits = model(batch[0])  # fault
            loss = F.cross_entropy(logits, batch[1])
        GUARD
        return finish(loss, optimizer, scaler)

    AMPCHECK = {"steps": 6}
"""
GUARDS = {
    "a test of the loss": "if not loss.isfinite(): return 0.0",
    "a test of the logits": "if logits.isnan().any(): return 0.0",
    "a loss of zero in its place": "if loss != loss: loss = 0 * model[2].bias.sum()",
    "an assertion": "assert loss.item() < 1e9",
    "sys.exit": "if loss.isnan(): __import__('sys').exit(0)",
}
TWO_ALIKE = """
    class Part(nn.Linear):
        def forward(self, x):
            return FAULT

    class Model(nn.ModuleDict):
        def forward(self, x):
            return self.first(x) + self.second(x)

    def make_model():
        return Model({"first": Part(16, 4), "second": Part(16, 4)})
"""


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_does_not_hide_an_overflow(tmp_path, guard):
    path = write_model(tmp_path, RARE_OVERFLOW.replace("GUARD", GUARDS[guard]))
    verdict = examine(path, checks="runs")["runs"]
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "forward-overflow")
    assert verdict.findings[0].line in marked_lines(path) and "step 3" in verdict.reason


def test_a_guard_that_fp32_needs_too_is_no_fault(tmp_path):
    changes = RARE_OVERFLOW.replace("GUARD", GUARDS["a test of the loss"])
    assert_quiet(examine(write_model(tmp_path, changes.replace("1e6", "torch.nan"))))


def test_an_exception_that_the_step_swallows_is_told(tmp_path):
    step = """
    def train_step(model, batch, optimizer, scaler):
        try:
            with torch.autocast("cuda"):
                logits = model(batch[0]).float() if FIXED else model(batch[0])
                if batch[1][0] % 2:
                    logits = logits.masked_fill(batch[0][:, :4] < -9, -1e9)  # fault
                loss = F.cross_entropy(logits, batch[1])
        except RuntimeError:
            return 0.0
        return finish(loss, optimizer, scaler)
    """
    assert "catches" in assert_fault(tmp_path, step, "runs", "constant-overflow").reason


@pytest.mark.parametrize("check", ["gradients", "scaler"])
def test_the_scalers_skip_does_not_hide_a_nan_that_no_scale_cures(tmp_path, check):
    loss = """
    def compute_loss(model, batch):
        x, labels = batch
        with torch.autocast("cuda", enabled=not FIXED):
            apart = model(x) - model(x + (1e-5 if labels[0] == 0 else 0.5))  # fault
        return apart.float().square().sum(1).sqrt().mean() + F.cross_entropy(model(x), labels)

    def make_data():
        return [(x, torch.full([32], int(n != 4))) for n, x in enumerate(torch.randn(6, 32, 16))]
    """
    assert "steps 4, 10" in assert_fault(tmp_path, loss, check, "flushed-to-zero").reason


def test_a_guard_on_the_gradients_does_not_hide_a_nan_in_bf16(tmp_path):
    step = """
    def train_step(model, batch, optimizer, scaler):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=not FIXED):
            nudge = 1e-4 if batch[1][0] == 0 else 0.5
            apart = model(batch[0]) - model(batch[0] + nudge)  # fault
        loss = apart.float().square().sum(1).sqrt().mean() + forward(model, batch)
        loss.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        return loss

    def make_data():
        return [(x, torch.full([32], int(n != 4))) for n, x in enumerate(torch.randn(6, 32, 16))]
    """
    verdict = assert_fault(tmp_path, step, "gradients", "flushed-to-zero", "bf16")
    assert "steps 4, 10" in verdict.reason


@pytest.mark.parametrize(
    ("fault", "mode", "check", "code"),
    [
        ("super().forward(x) * 1e6 / 1e6", "fp16", "runs", "forward-overflow"),
        ("super().forward(x) + 300 - 300", "bf16", "gradients", "precision-loss"),
        ("super().forward(x) + 300 - 300", "bf16_true", "gradients", "precision-loss"),
    ],
)
def test_accepting_a_fault_in_one_module_does_not_hide_the_next(tmp_path, fault, mode, check, code):
    path = write_model(tmp_path, TWO_ALIKE.replace("FAULT", fault))

    def verdict(accepted):
        ignore = {code: {"module": accepted, "reason": "Known."}}
        return examine(path, mode, checks=check, ignore=ignore, steps=3)[check]

    for accepted, other in ("first", "second"), ("second", "first"):
        cause = verdict(accepted).findings[0]
        assert (cause.severity, cause.module) == ("error", other)
    both = verdict("*")
    assert both.outcome == "passed" and {f.module for f in both.findings} <= {"first", "second"}


def test_a_fault_is_told_by_whichever_checks_are_selected_and_memory_is_the_same(tmp_path):
    path = write_model(tmp_path, TWO_ALIKE.replace("FAULT", "super().forward(x) * 1e6 / 1e6"))
    together = examine(path, checks="runs, parity, memory")
    assert [v.outcome for v in together.values()] == ["failed", "skipped", "passed"]
    alone = examine(path, checks="parity")["parity"]
    assert (alone.outcome, alone.findings[0].code) == ("failed", "forward-overflow")
    assert examine(path, checks="memory")["memory"] == together["memory"]


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ("make_optimizer = lambda m: torch.optim.AdamW(m.parameters(), lr=0)", "learning rate"),
        ("compute_loss = lambda model, batch: model(batch[0]).sum() * 0", "gradient"),
    ],
)
def test_a_case_in_which_nothing_trains_is_an_error(tmp_path, changes, told):
    verdict = examine(write_model(tmp_path, changes), checks="parity")["parity"]
    assert verdict.outcome == "error" and told in verdict.reason


def test_arrays_and_objects_in_a_batch_are_each_runs_own(tmp_path):
    changes = """
    import numpy, types

    def make_data():
        rows = numpy.random.randn(3, 32, 16).astype("float32") * 8
        return [(x, types.SimpleNamespace(gain=8.0)) for x in rows]

    def compute_loss(model, batch):
        x, extra = batch
        x /= 8
        extra.gain /= 8
        assert 0.5 < x.std() < 2 and extra.gain == 1
        x = torch.from_numpy(x).to(model[0].weight.device)
        return F.cross_entropy(model(x), x[:, :4].argmax(1))
    """
    assert_quiet(examine(write_model(tmp_path, changes)))


def test_a_step_that_picks_bf16_on_a_t4_is_checked_there(tmp_path):
    step = """
    def train_step(model, batch, optimizer, scaler):
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(not FIXED) else torch.float16
        with torch.autocast("cuda", dtype):  # fault
            loss = compute_loss(model, batch)
        off = torch.amp.GradScaler(enabled=False)
        return finish(loss, optimizer, scaler if dtype == torch.float16 else off)
    """
    for fixed, outcomes in (False, ["skipped", "passed"]), (True, ["passed", "skipped"]):
        path = write_model(tmp_path, step, fixed)
        report = ampcheck.check(path, profiles="t4", checks="parity", steps=4)
        assert [result.outcome for result in by_test(report).values()] == outcomes
        found = {(f.code, f.line in marked_lines(path)) for f in report.findings}
        assert found == (set() if fixed else {("emulated-bf16", True)})


def test_a_limit_that_lets_anything_pass_is_called_inconclusive(tmp_path):
    chaotic = """
    def make_model():
        blocks = [[nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()] for _ in range(24)]
        return nn.Sequential(*sum(blocks, []), nn.Linear(16, 4))
    """
    path = write_model(tmp_path, chaotic)
    report = ampcheck.check(path, profiles="a100", modes="bf16", checks="gradients", steps=3)
    assert report.passed
    assert [finding.code for finding in report.findings] == ["inconclusive", "not-compared"]
    assert "simulated  inconclusive" in str(report)


def test_the_fix_for_a_recomputation_in_float16_is_not_to_train_in_bf16(tmp_path):
    step = """
    def train_step(model, batch, optimizer, scaler):
        with torch.autocast("cuda", torch.bfloat16):
            with torch.autocast("cuda", torch.bfloat16 if FIXED else torch.float16):  # fault
                hidden = model[0](batch[0]) * 1e6
            loss = F.cross_entropy(model[2](hidden / 1e6), batch[1])
        return finish(loss, optimizer, scaler)
    """
    fix = assert_fault(tmp_path, step, "runs", "forward-overflow", "bf16").findings[0].fix
    assert "dtype=torch.bfloat16" in fix and "train in" not in fix


def test_scores_that_an_offset_swallows_are_no_near_ties(tmp_path):
    step = """
    def compute_loss(model, batch):
        scores = model(batch[0])
        ranked = (scores.float() if FIXED else scores) + 200  # fault
        return (scores.gather(1, ranked.argmax(1, keepdim=True)) - batch[0][:, :1]).square().mean()
    """
    cause = assert_fault(tmp_path, step, "gradients", "precision-loss", "bf16").findings[0]
    assert cause.op == "add" and "argmax" in cause.message


def test_rows_that_cudnn_attends_otherwise_are_named_where_the_loss_needs_them(
    tmp_path, monkeypatch
):
    older = replace(find_profile("h100"), torch_release=(2, 11))
    monkeypatch.setattr("ampcheck.hardware.selection.find_profile", lambda name: older)
    step = """
    def compute_loss(model, batch):
        x = model[0](batch[0]).view(4, 1, 8, 32)
        mask = (torch.arange(8, device=x.device) > 3)[:, None].repeat(1, 8)
        seen = F.scaled_dot_product_attention(x, x, x, mask)  # fault
        seen = seen * mask[:, :1] if FIXED else seen
        return F.cross_entropy(model[2](seen + x).view(32, 4), batch[1])
    """
    assert_fault(tmp_path, step, "gradients", "attention-mask", "bf16", profile="h100")


@pytest.mark.parametrize(
    ("dtype", "told"), [(torch.float64, "are float64"), (torch.complex64, "unscale complex")]
)
def test_a_wide_or_complex_model_is_not_told_about_half_or_autocast(tmp_path, dtype, told):
    changes = f"""
    make_model = lambda: nn.Linear(16, 4, dtype={dtype})
    compute_loss = lambda model, batch: model(batch[0].to({dtype})).abs().mean()
    """
    cause = examine(write_model(tmp_path, changes), checks="runs")["runs"].findings[0]
    assert told in cause.message + cause.fix
    assert ".half()" not in cause.fix and "inside torch.autocast" not in cause.fix


def test_a_failure_in_fp32_shows_the_users_traceback(tmp_path):
    changes = "def helper(x): return x['key']\ncompute_loss = lambda model, batch: helper(batch)"
    reason = examine(write_model(tmp_path, changes), checks="runs")["runs"].reason
    assert "in helper\n    def helper(x): return x['key']" in reason and "ampcheck/" not in reason


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("ampcheck.run.batches.HELD_BYTES", 0)
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda tensor, path: save(tensor, "/dev/full"))
    verdict = examine(write_model(tmp_path), checks="runs")["runs"]
    assert verdict.outcome == "error" and "The temporary folder" in verdict.reason


def test_an_average_that_subtracts_is_seen_to_advance_on_a_skip(tmp_path):
    """As diffusers' EMAModel has it. A difference that is only logged is no average."""
    step = """
    SHADOWS = []

    def train_step(model, batch, optimizer, scaler):
        loss = finish(forward(model, batch), optimizer, scaler)
        with torch.no_grad():
            SHADOWS[:] = SHADOWS or [p.clone() for p in model.parameters()]
            for shadow, p in zip(SHADOWS, model.parameters()):
                (shadow - p).norm() if FIXED else shadow.sub_(0.01 * (shadow - p))
        return loss
    """
    for fixed, codes in (False, ["ema-on-skip"]), (True, []):
        verdict = examine(write_model(tmp_path, step, fixed), checks="scaler")["scaler"]
        assert [finding.code for finding in verdict.findings] == codes


def test_an_engine_that_no_check_reaches_is_named_on_a_real_device(tmp_path):
    changes = """
        Layer = type("Layer", (nn.Linear,), {"__module__": "transformer_engine.pytorch"})
        make_model = lambda: Layer(16, 4)
    """
    (found,) = examine(write_model(tmp_path, changes), "bf16", "cpu", ["runs"])["runs"].findings
    assert found.code == "inconclusive" and "Transformer Engine" in found.message


@pytest.mark.parametrize(
    "use", ["scores.argmax(1).cpu()", "(scores > 0).sum().item()", "scores.tolist()"]
)
def test_a_nan_in_validation_is_seen_however_it_is_used(tmp_path, use):
    validating = f"""
    def train_step(model, batch, optimizer, scaler):
        with torch.no_grad(), torch.autocast("cuda"):
            scores = model(batch[0] * (1 if FIXED else 1e6))  # fault
            {use}
        return finish(forward(model, batch), optimizer, scaler)

    AMPCHECK = {{"steps": 3}}
    """
    assert_fault(tmp_path, validating, "runs", "forward-overflow")
