"""Scripts in which no torch.optim optimizer trains a module's own weights."""

import pytest
from checking import assert_quiet
from scripting import DATA

START = f"""{DATA}
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).cuda()
batches = [(inputs.cuda(), labels.cuda()) for inputs, labels in loader] * 1000

def loss_of(network, inputs, labels):
    with torch.autocast("cuda", torch.bfloat16):
        scores = network(inputs)
        scores = (scores + OFFSET) - OFFSET  # fault
        return F.cross_entropy(scores, labels)
"""
SCRIPTS = {
    "through .data": """
        for batch in batches:
            loss_of(model, *batch).backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
                weight.grad.zero_()
    """,
    "autograd.grad": """
        for batch in batches:
            gradients = torch.autograd.grad(loss_of(model, *batch), list(model.parameters()))
            with torch.no_grad():
                for weight, gradient in zip(model.parameters(), gradients):
                    weight -= 0.1 * gradient
    """,
    "autograd.grad for an optimizer": """
        optimizer = torch.optim.Adam(model.parameters())
        for batch in batches:
            gradients = torch.autograd.grad(loss_of(model, *batch), list(model.parameters()))
            for weight, gradient in zip(model.parameters(), gradients):
                weight.grad = gradient
            optimizer.step()
    """,
    "torch.func.grad": """
        def functional(weights, *batch):
            return loss_of(lambda x: torch.func.functional_call(model, weights, x), *batch)

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        for batch in batches:
            gradients = torch.func.grad(functional)(weights, *batch)
            weights = {name: weights[name] - 0.1 * gradients[name] for name in weights}
    """,
    "master weights": """
        model.insert(1, nn.LayerNorm(32).cuda())
        masters = [weight.detach().clone().requires_grad_() for weight in model.parameters()]
        model.bfloat16()
        optimizer = torch.optim.Adam(masters, 1e-4)
        for batch in batches:
            model.zero_grad()
            loss_of(model, *batch).backward()
            for master, weight in zip(masters, model.parameters()):
                master.grad = weight.grad.float()
            optimizer.step()
            for master, weight in zip(masters, model.parameters()):
                weight.data.copy_(master)
    """,
    "an input": """
        model.requires_grad_(False)
        image = torch.randn(32, 16, device="cuda", requires_grad=True)
        optimizer = torch.optim.Adam([image], 0.01)
        while True:
            optimizer.zero_grad()
            loss_of(model, image, batches[0][1]).backward()
            optimizer.step()
    """,
    "no module": """
        del model
        weight = torch.randn(16, 4, device="cuda").div(4).requires_grad_()
        for batch in batches:
            loss_of(lambda x: x @ weight, *batch).backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
            weight.grad = None
    """,
}


QUICK = ("through .data", "torch.func.grad")


@pytest.mark.parametrize(
    "kind",
    [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in SCRIPTS],
)
def test_a_healthy_script_passes_and_a_fault_in_it_is_found(project, kind):
    project.write(SCRIPTS[kind], START.replace("OFFSET", "0"))
    verdicts = project.examine(["runs", "parity", "gradients", "memory"], mode="bf16")
    assert_quiet(verdicts)
    assert verdicts["runs"].metrics["steps"] == 6
    assert 0 < verdicts["gradients"].metrics["gradient_error"] < 0.05
    assert 0.5 < verdicts["parity"].series["loss"][0] < 3
    project.write(SCRIPTS[kind], START.replace("OFFSET", "1000"))
    assert project.verdict("gradients", mode="bf16").outcome == "failed"


SCALED = """
    scale = 2.0**20
    for batch in batches:
        model.zero_grad()
        (loss_of(model, *batch) * scale).backward()
        if GUARD:
            scale /= 4
            continue
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad / scale
"""


@pytest.mark.slow
def test_a_hand_made_loss_scale_must_skip_an_overflow(project):
    start = START.replace("OFFSET", "0")
    guard = "not all(weight.grad.isfinite().all() for weight in model.parameters())"
    project.write(SCALED.replace("GUARD", guard), start)
    verdicts = project.examine()
    assert_quiet(verdicts)
    assert verdicts["scaler"].outcome == "passed"
    project.write(SCALED.replace("GUARD", "False").replace("2.0**20", "1024"), start)
    assert project.verdict("scaler").findings[0].code == "no-scaler"


def test_what_cannot_be_checked_is_one_error(project):
    project.write(
        "for batch in batches: loss_of(model, *batch).backward()", START.replace("OFFSET", "0")
    )
    verdicts = project.examine(["runs", "parity", "gradients", "memory", "speed"], mode="bf16")
    assert [each.outcome for each in verdicts.values()] == ["error", *["skipped"] * 4]
    assert "cannot tell what it trains" in verdicts["runs"].reason


def test_gradients_that_are_summed_by_hand_in_16_bits_get_their_line(project):
    project.write(
        """
        model = nn.Linear(16, 4).cuda().bfloat16()
        masters = [each.detach().float().requires_grad_() for each in model.parameters()]
        optimizer = torch.optim.SGD(masters, 0.1)
        for inputs, labels in loader:
            model.zero_grad()
            F.cross_entropy(model(inputs.cuda().bfloat16()).float(), labels.cuda()).backward()
            for master, weight in zip(masters, model.parameters()):
                total = torch.full_like(weight, 30)
                total += weight.grad  # fault
                master.grad = total.float() - 30
            optimizer.step()
            for master, weight in zip(masters, model.parameters()):
                weight.data.copy_(master)
        """,
        DATA,
    )
    verdict = project.verdict("gradients", mode="bf16", steps=3)
    assert (verdict.outcome, verdict.findings[0].line) == ("failed", project.marked_line())
