"""`ampcheck run` on values that stop being finite, and scripts that only run a model."""

import re
import subprocess
import sys

import pytest
import torch
from checking import complaints
from scripting import DATA, LOOP

from ampcheck.virtual.autocast import cache_keeps_gradients

SERVING = """
class Encoder(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        hidden = hidden.float() if sys.argv[1:] else hidden
        return hidden / (hidden * hidden).sum(-1, keepdim=True).sqrt()  # fault

model = nn.Sequential(Encoder(16, 64)).half().cuda().eval()
with torch.inference_mode():
    for inputs, _ in loader:
        model(inputs.half().cuda() * 1000)
"""
TRAINING = """
import math
scaler = torch.amp.GradScaler(init_scale=2.0**24)  # So that the first steps overflow as usual.

def forward(batch, number):
    with torch.autocast("cuda"):
        logits = model(batch[0].cuda())
        logits = logits.masked_fill(torch.eye(32, 4, device="cuda") > 1, -math.inf)
        spread = (logits * (0 if number == 12 else 1)).square().sum().sqrt()  # backward
        louder = logits * (1e7 if number == 17 else 1)  # forward
        return F.cross_entropy(louder, batch[1].cuda()) + 0.01 * spread

for number, batch in enumerate([*loader] * 3):
    optimizer.zero_grad()
    if (loss := forward(batch, number)).isfinite():
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


def account(folder, script):
    (folder / "train.py").write_text(script)
    command = [sys.executable, "-m", "ampcheck", "run", "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def line_of(script, mark):
    return next(n for n, line in enumerate(script.splitlines(), 1) if line.endswith(mark))


def test_one_run_names_what_the_scaler_and_a_guard_hide_and_no_routine_overflow(tmp_path):
    script = LOOP + TRAINING
    first, second = re.findall(r"error +(.*)", told := account(tmp_path, script))
    assert "skipped (steps 0, 1" in told
    assert first.startswith(
        f"not-finite train.py:{line_of(script, '# backward')}: At step 12, sqrt"
    )
    assert "in backward" in first and "FP32 gives the same" in first
    assert second.startswith(
        f"forward-overflow train.py:{line_of(script, '# forward')}: At step 17"
    )
    assert "FP32 would have held" in second


def test_a_checkpoint_is_looked_at_before_the_first_step(tmp_path):
    weights = {"0.bias": torch.full([32], 40_000.0), "3.bias": torch.full([4], torch.nan)}
    torch.save(weights, tmp_path / "late.pt")
    ending = """
model.load_state_dict(torch.load("late.pt"), strict=False)
bias = model[0].bias
moments = {"exp_avg": torch.zeros_like(bias), "exp_avg_sq": torch.full_like(bias, torch.inf)}
optimizer.state[bias] = {"step": torch.tensor(9.0), **moments}
step(next(iter(loader)))
print("trained", file=sys.stderr)
"""
    before = account(tmp_path, LOOP + ending).partition("trained")[0]
    assert "not finite already: 3.bias, the optimizer's exp_avg_sq of 0.bias" in before
    assert "0.bias (40,000 in float16)" in before


def test_one_run_of_a_served_model_names_its_overflow(tmp_path):
    told = account(tmp_path, DATA + SERVING)
    assert f"forward-overflow train.py:{line_of(DATA + SERVING, '# fault')} in 0: mul gave" in told


def test_a_script_that_only_runs_a_model_gets_outputs(project):
    project.write(SERVING, start=DATA)
    results = project.examine(["runs", "parity", "outputs", "memory"])
    assert [r.outcome for r in results.values()] == ["passed", "skipped", "failed", "passed"]
    assert results["outputs"].findings[0].line == project.marked_line()
    project.write(SERVING.replace("sys.argv[1:]", "True"), start=DATA)
    assert project.verdict("outputs").outcome == "passed"


POOLING = """
model = nn.Linear(16, 64).half().cuda().eval()
for number in range(3):
    inputs = torch.randn(8, 16)
    inputs[5] *= LOUDER if number == 2 else 1
    hidden = model(inputs.half().cuda()).detach()
    embeddings = hidden / (hidden * hidden).sum(-1, keepdim=True).sqrt()  # fault
    READ
    hidden[hidden > 0.5].cpu()  # Its size depends on rounding.
"""


@pytest.mark.parametrize(
    ("read", "check"),
    [
        ("embeddings.cpu().numpy()", "outputs"),
        ("embeddings.tolist()", "outputs"),
        ("print(embeddings)", "outputs"),
        ("(hidden * hidden).sum().item()", "runs"),
    ],
)
def test_what_a_script_makes_of_its_outputs_is_checked_too(project, read, check):
    script = POOLING.replace("READ", read)
    project.write(script.replace("LOUDER", "1000"), start=DATA)
    verdict = project.verdict(check, steps=3)
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "forward-overflow")
    if check == "outputs":
        assert verdict.findings[0].line == project.marked_line()
        assert "example 5 of batch 2" in verdict.reason
    project.write(script.replace("LOUDER", "1"), start=DATA)
    assert project.verdict(check, steps=3).outcome == "passed"


def test_a_script_that_trains_by_hand_is_not_taken_for_a_served_one(project):
    project.write("nn.Linear(16, 1).cuda()(x.cuda()).sum().backward()", start=DATA)
    verdict = project.verdict("outputs")
    assert verdict.outcome == "error" and "without stepping" in verdict.reason


def test_a_loop_that_passes_over_a_nan_does_not_hide_it(project):
    project.write("""
        for number, (inputs, labels) in enumerate([*loader] * 3):
            inputs = inputs * (1e6 if number == 3 else 1)
            if not forward((inputs, labels)).isnan():
                step((inputs, labels))
    """)
    verdict = project.verdict("runs")
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "forward-overflow")


@pytest.mark.parametrize(("louder", "outcome"), [(1e6, "failed"), (1, "passed")])
def test_a_validation_before_the_first_step_is_seen(project, louder, outcome):
    project.write(f"""
        with torch.no_grad():
            print(forward((x[:32] * {louder}, next(iter(loader))[1])).item())
        for batch in loader:
            step(batch)
    """)
    verdict = project.verdict("runs")
    assert verdict.outcome == outcome
    if outcome == "failed":
        assert verdict.reason.startswith("Before training")
        assert verdict.findings[0].code == "forward-overflow"


@pytest.mark.parametrize(("spoilt", "check"), [("* 3e5", "runs"), ("/ (x * 3e5)", "parity")])
def test_features_that_overflowed_before_training_are_traced_to_their_line(project, spoilt, check):
    project.write(f"""
        x = torch.randn(32, 16, device="cuda").abs().add(1).half()
        features = (x {spoilt}).float() * 3e5 + x  # fault
        for _, labels in loader:
            step((features, labels))
    """)
    cause = project.verdict(check).findings[0]
    assert (cause.code, cause.line) == ("forward-overflow", project.marked_line())


SAMPLING = """
for inputs, labels in loader:
    with torch.autocast("cuda"):
        with torch.no_grad():
            model(inputs.cuda())  # As a policy samples before it learns.
        loss = F.cross_entropy(model(inputs.cuda()), labels.cuda())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.mark.skipif(not cache_keeps_gradients(), reason="In this torch, the script is at fault.")
def test_a_pass_without_gradients_before_the_first_step_raises_no_alarm(project, tmp_path):
    project.write(SAMPLING)
    assert project.verdict("gradients", steps=12).outcome == "passed"
    assert "bf16" not in account(tmp_path, LOOP + SAMPLING)


def test_a_script_that_calls_its_model_once_is_measured_too(project):
    project.write("nn.Linear(16, 4096).half().cuda()(torch.ones(512, 16).half().cuda())", DATA)
    results = project.examine(["memory", "speed"])
    assert not complaints(results)
    assert results["memory"].metrics["peak_mib"] >= 512 * 4096 * 2 / 2**20


@pytest.mark.parametrize(("on_cpu", "outcome"), [("float32", "skipped"), ("bfloat16", "passed")])
def test_a_script_that_keeps_16_bits_for_gpus_is_skipped_on_the_cpu(project, on_cpu, outcome):
    serving = f"""
        place = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.{on_cpu})
        nn.Linear(16, 4).to(*place)(torch.randn(8, 16).to(*place))
    """
    project.write(serving, DATA)
    results = project.examine(["runs", "outputs"], profile="cpu", mode="bf16")
    assert {result.outcome for result in results.values()} == {outcome}
