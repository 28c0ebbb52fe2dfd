"""Scripts that only run a model."""

import pytest
from checking import complaints
from scripting import DATA, SERVING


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
    assert verdict.outcome == "error" and "cannot tell what it trains" in verdict.reason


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


def test_a_cast_that_overflows_under_inference_mode_gets_its_line(project):
    project.write(
        """
        class Filter(nn.Linear):
            def forward(self, x):
                return super().forward(x * 1e6).float().tanh() * 0 + 1  # fault

        model = Filter(16, 4).cuda()
        for inputs, _ in loader:
            with torch.inference_mode(), torch.autocast("cuda"):
                model(inputs.cuda())
        """,
        DATA,
    )
    cause = project.verdict().findings[0]
    assert (cause.code, cause.line) == ("forward-overflow", project.marked_line())
