"""The path for a real GPU, driven through the virtual one. No real GPU takes part."""

import pytest
import torch
from checking import assert_quiet, examine, write_model

from ampcheck import virtual_gpu
from ampcheck.run.watch.randomness import with_plain_dropout
from ampcheck.virtual.fused import ATTENTION

pytestmark = pytest.mark.usefixtures("virtual_gpus_are_detected")

NOISY = """
    import numpy

    def jitter(gradient):
        noise = numpy.random.default_rng().standard_normal(gradient.shape, dtype="float32")
        return gradient * (1 + 0.01 * torch.from_numpy(noise).to(gradient.device))

    def make_model():
        model = nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.5), nn.Linear(32, 4))
        for parameter in model.parameters():
            parameter.register_hook(jitter)
        return model

    def train_step(model, batch, optimizer, scaler):
        optimizer.zero_grad()
        scaler.scale(loss := forward(model, batch)).backward()
        if FIXED:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss

    def save_state(*parts):
        return [part.state_dict() for part in parts]

    def load_state(state, *parts):
        for part, saved in zip(parts, state):
            part.load_state_dict(saved)
"""


@pytest.fixture
def detected():
    with virtual_gpu("a100"):
        yield "detected"


def test_dropout_masks_match_although_the_gpus_own_depend_on_the_dtype(detected, tmp_path):
    dropout = (
        "make_model = lambda: nn.Sequential(nn.Linear(16, 32), nn.Dropout(), nn.Linear(32, 4))"
    )
    verdicts = examine(write_model(tmp_path, dropout), profile=detected)
    assert_quiet(verdicts)
    assert {verdict.evidence for verdict in verdicts.values()} == {"measured"}
    assert verdicts["gradients"].metrics["gradient_error"] < 0.002


def test_run_to_run_noise_raises_no_alarm_and_hides_no_fault(detected, tmp_path):
    assert_quiet(examine(write_model(tmp_path, NOISY, fixed=True), profile=detected))
    verdict = examine(write_model(tmp_path, NOISY), profile=detected, checks=["scaler"])["scaler"]
    assert verdict.outcome == "failed"


def test_attention_with_dropout_is_kept_from_the_fused_backends(monkeypatch):
    def flash_is_enabled(op, *args, **kwargs):
        return torch.backends.cuda.flash_sdp_enabled()

    monkeypatch.setattr("ampcheck.virtual.fused.decomposed", flash_is_enabled)
    q = torch.ones(1, 2, 8)
    assert with_plain_dropout(ATTENTION, q, q, q)
    assert not with_plain_dropout(ATTENTION, q, q, q, None, 0.1)


def test_more_gpus_than_there_are_is_an_error(detected, tmp_path):
    verdict = examine(write_model(tmp_path), profile=detected, checks=["runs"], gpus=2)["runs"]
    assert verdict.outcome == "error" and "this machine has 1" in verdict.reason
