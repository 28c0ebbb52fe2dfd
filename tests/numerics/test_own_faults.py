"""A failure of ampcheck's own code is an error that names ampcheck, and never a pass."""

import pytest
from checking import examine, write_model

SWALLOWING = """
    def train_step(model, batch, optimizer, scaler):
        loss = finish(forward(model, batch), optimizer, scaler)
        try:
            print(loss.item())
        except Exception:
            pass
        return loss
"""
SPOILT_METRIC = """
    def compute_loss(model, batch):
        logits = model(batch[0])
        print((logits.detach() * 1e6).float().mean().item())
        return F.cross_entropy(logits, batch[1])
"""
NEAR_THE_LIMIT = SPOILT_METRIC.replace(".float().mean()", ".abs().clamp(max=1).float().mean()")
CLIPPING = """
    def train_step(model, batch, optimizer, scaler):
        optimizer.zero_grad()
        scaler.scale(loss := forward(model, batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss
"""

# What is replaced by None, the case, and the check that then cannot give a verdict.
BROKEN = {
    "the watcher of updates": ("run.watch.updates.KEPT_GRADIENTS", "", "runs"),
    "the watcher of state": ("run.watch.state_tensors.sketches_of", "", "runs"),
    "a watcher, under the user's except": ("run.watch.reads.observe_number", SWALLOWING, "runs"),
    "the planting of an overflow": ("run.watch.interventions.local", "", "scaler"),
    "a measure": ("judge.state.true_movement", "", "parity"),
    "the shadows of a warning": ("numerics.shadows.shadow.largest_of", NEAR_THE_LIMIT, "runs"),
}
# The same, where the check has already found a fault.
BROKEN_DIAGNOSIS = {
    "the shadows of a fault": ("numerics.shadows.shadow.disagreement", SPOILT_METRIC, "runs"),
    "the events of a gradient": ("diagnosis.gradient_events.hypot", CLIPPING, "scaler"),
    "the wording": ("diagnosis.wording.number", SPOILT_METRIC, "runs"),
    "the tried fix": ("run.watch.interventions.is_view", SPOILT_METRIC, "runs"),
}


@pytest.mark.parametrize("part", BROKEN)
def test_a_failure_in_ampcheck_is_an_error_that_names_it(tmp_path, monkeypatch, part):
    name, changes, check = BROKEN[part]
    monkeypatch.setattr(f"ampcheck.{name}", None)
    verdict = examine(write_model(tmp_path, changes), checks=[check], steps=4)[check]
    assert verdict.outcome == "error" and "ampcheck itself raised" in verdict.reason
    assert "FP32 too" not in verdict.reason and not verdict.findings


@pytest.mark.parametrize("part", BROKEN_DIAGNOSIS)
def test_a_failure_in_diagnosis_leaves_the_fault_and_names_ampcheck(tmp_path, monkeypatch, part):
    name, changes, check = BROKEN_DIAGNOSIS[part]
    monkeypatch.setattr(f"ampcheck.{name}", None)
    verdict = examine(write_model(tmp_path, changes), checks=[check], steps=4)[check]
    cause = verdict.findings[0]
    assert verdict.outcome == "failed" and "ampcheck itself raised" in cause.message + cause.fix


def test_a_limit_of_the_simulator_in_a_later_run_is_told_as_that(tmp_path):
    step = """
    def train_step(model, batch, optimizer, scaler):
        scale = scaler.get_scale()
        loss = finish(forward(model, batch), optimizer, scaler)
        if scaler.get_scale() < scale:
            raise RuntimeError("The kernel's input must be a CUDA tensor.")
        return loss
    """
    verdict = examine(write_model(tmp_path, step), checks=["scaler"], steps=4)["scaler"]
    assert verdict.outcome == "error" and "cannot simulate a CUDA extension" in verdict.reason
