"""Scripts at their production size, and past their first steps."""

import pytest
from checking import complaints
from scripting import DATA, LOOP

START = f"{LOOP}\nFIXED = os.path.exists('fixed')\n"
FAULTS = {
    "a validation every 150 steps, with no loader": (
        """
    for number in range(400):
        step((x[:32], x[:32, :4].argmax(1)))
        if number % 150 == 149:
            with torch.no_grad(), torch.autocast("cuda"):
                logits = model(x.cuda())
            logits = logits.float() if FIXED else logits
            print((logits.abs() * 1000).sum().item())  # fault
    """,
        "fp16",
        "from step 149",
    ),
    "an evaluation after the last step": (
        """
    for number in range(100):
        step((x[:32], x[:32, :4].argmax(1)))
    with torch.no_grad(), torch.autocast("cuda"):
        logits = model(x.cuda())
    print(((logits.float() if FIXED else logits).abs() * 1000).sum().item())  # fault
    """,
        "fp16",
        "from step 99",
    ),
    "a sum that stalls": (
        """
    total = 0
    for number in range(900):
        loss = forward((torch.randn(32, 16), torch.randint(4, (32,))))
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        total = total + (loss.detach() if FIXED else loss.detach().bfloat16())  # fault
    """,
        "bf16",
        "has moved",
    ),
    "a weight that grows until its square overflows": (
        """
    model.gain = nn.Parameter(torch.ones(4, device="cuda"))
    optimizer = torch.optim.SGD([model.gain], 1.0)
    for number in range(200):
        with torch.autocast("cuda"):
            logits = model(x.cuda())
        gain = model.gain if FIXED else model.gain.half()
        size = gain * gain  # fault
        loss = logits.float().mean() - 2 * size.float().sqrt().sum()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
    """,
        "fp16",
        "from step 12",
    ),
    "a mask value that does not fit, behind an early stop that skipping sets off": (
        """
    best, patience = 99.0, 0
    for number in range(120):
        loss = forward((x[:32], x[:32, :4].argmax(1)))
        if number > 90:
            scores = loss.detach().expand(2).to(torch.float32 if FIXED else torch.float16)
            scores.masked_fill(scores > 0, -1e9)  # fault
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        patience, best = 0 if loss.item() < best else patience + 1, min(best, loss.item())
        if patience > 30:
            break
    """,
        "fp16",
        "at step 91",
    ),
    "a mask value that does not fit, in a step that is skipped": (
        """
    for number in range(4000):
        step((x[:32], x[:32, :4].argmax(1)))
        if number == 2500:
            scores = x.cuda().to(torch.float32 if FIXED else torch.float16)
            scores.masked_fill(scores > 0, -1e9)  # fault
    """,
        "fp16",
        "from step 2,499",
    ),
    "a checkpoint after 120 steps that loses the optimizer's state": (
        """
    done = 0
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])  # fault
        done = saved["done"]
        if FIXED:
            optimizer.load_state_dict(saved["optimizer"])
    for done in range(done + 1, 301):
        step((x[:32], x[:32, :4].argmax(1)))
        if done % 120 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"done": done}, "last.pt")
    """,
        "bf16",
        "resumes from its checkpoint",
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * ("mask" in n or "sum" in n)) for n in FAULTS],
)
def test_a_fault_shows_only_late(project, name):
    text, mode, told = FAULTS[name]
    project.write(text, START)
    verdicts = project.examine(["runs", "long_run"], mode, budget=10)
    assert verdicts["runs"].outcome == "passed"
    assert verdicts["long_run"].outcome == "failed" and told in verdicts["long_run"].reason
    assert verdicts["long_run"].findings[0].line == project.marked_line()
    project.write(text, START.replace("os.path.exists('fixed')", "True"))
    verdicts = project.examine(["runs", "long_run"], mode, budget=10)
    assert [verdict.outcome for verdict in verdicts.values()] == ["passed", "passed"]
    assert not verdicts["long_run"].findings


def test_a_rate_that_is_set_by_hand_is_reached_by_skipping(project):
    project.write("""
    model.bfloat16()  # fault
    optimizer = torch.optim.RMSprop(model.parameters(), alpha=0.9)
    for number in range(1500):
        optimizer.param_groups[0]["lr"] = 1e-2 if number < 1000 else 1e-5
        step((torch.randn(32, 16), torch.randint(4, (32,))))
    """)
    verdict = project.verdict("long_run", mode="bf16", budget=4)
    assert verdict.outcome == "failed" and "which is 1e-05" in verdict.reason
    assert verdict.findings[0].line == project.marked_line()


def test_an_exception_after_skipped_steps_proves_nothing(project):
    project.write("""
    for number in range(10**6):
        before = model[0].weight.clone()
        step((x[:32], x[:32, :4].argmax(1)))
        assert not before.equal(model[0].weight)
    """)
    verdict = project.verdict("long_run", mode="bf16", budget=1)
    assert verdict.outcome == "passed"
    assert "after skipped steps the code raised AssertionError" in verdict.findings[-1].message


def test_a_run_without_an_end_stops_at_the_same_step_each_time(project):
    project.write("while True:\n    step((x[:32], x[:32, :4].argmax(1)))")
    first, second = (project.verdict("long_run", mode="bf16", budget=0.5) for _ in range(2))
    assert first.outcome == second.outcome == "passed"
    assert first.metrics["steps"] > first.metrics["trained_steps"]
    assert "`budget` of 0.5 s" in first.findings[-1].message


def test_no_step_after_the_compared_ones_writes_to_a_real_folder(project):
    (project.path / "out").mkdir(exist_ok=True)
    project.write("""
    for number in range(60):
        step((x[:32], x[:32, :4].argmax(1)))
        if number > 30:
            open("out/late.txt", "w").close()
    """)
    assert project.verdict("long_run", writable="out").outcome == "passed"
    assert not (project.path / "out" / "late.txt").exists()
    verdict = project.verdict("long_run", network=True)
    assert verdict.outcome == "skipped" and "`network`" in verdict.reason


def test_a_served_script_is_compared_to_its_last_input(project):
    text = """
    model = nn.Linear(16, 16).half().cuda()
    with torch.no_grad():
        for number in range(50):
            outputs = model(torch.randn(2000 if number == 44 else 4, 16).half().cuda())
            print((outputs.abs() * 10).sum().item())  # fault
    """
    project.write(text, DATA)
    verdicts = project.examine(["outputs", "long_run"])
    assert verdicts["outputs"].outcome == "passed" and verdicts["long_run"].outcome == "failed"
    assert verdicts["long_run"].findings[0].line == project.marked_line()


MICRO_BATCHES = """
model = nn.Linear(16, 16).cuda()
masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
model.bfloat16()
optimizer = torch.optim.SGD(masters, 0.1)
for update in range(100):
    for master in masters:
        master.grad = torch.zeros_like(master)
    for _ in range(int(sys.argv[-1]) if sys.argv[1:] else 34):
        inputs = (torch.randn(8, 16) + 1).cuda().bfloat16()
        F.mse_loss(model(inputs).float(), inputs.float() + 3).div(500).backward()  # fault
    for p, master in zip(model.parameters(), masters):
        master.grad, p.grad = master.grad + p.grad, None
    optimizer.step()
    with torch.no_grad():
        for p, master in zip(model.parameters(), masters):
            p.copy_(master)
"""


def test_many_micro_batches_train_and_too_many_lose_their_gradients(project):
    project.write(MICRO_BATCHES, DATA)
    verdicts = project.examine(["runs", "full_size"], "bf16", steps=3, full_size_args="600")
    assert verdicts["runs"].outcome == "passed"
    cause = verdicts["full_size"].findings[0]
    assert (cause.code, cause.line) == ("lost-updates", project.marked_line())
    assert "600 micro-batches" in cause.message


def test_a_loaders_batches_are_joined_to_the_production_size(project):
    project.write("train()")
    verdict = project.verdict("full_size", batch_size=500)
    assert complaints({"": verdict}) == {}
    assert verdict.series["covered"]["full_size"] == "one update at a batch of 500 x 16"
    project.write("for _ in range(9):\n    step((x[:32], x[:32, :4].argmax(1)))")
    verdict = project.verdict("full_size", batch_size=500)
    assert verdict.outcome == "skipped" and "`full_size_args`" in verdict.reason


def test_a_distributed_script_goes_on_with_one_rank(project):
    project.write("""
    torch.distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(model)
    for number in range(80):
        step((x[:32], x[:32, :4].argmax(1)))
    with torch.no_grad(), torch.autocast("cuda"):
        logits = model(x.cuda())
    print((logits.abs() * 9000).sum().item())  # fault
    """)
    verdicts = project.examine(["runs", "long_run"], world_size=2)
    assert verdicts["runs"].outcome == "passed" and verdicts["long_run"].outcome == "failed"
    assert verdicts["long_run"].findings[0].line == project.marked_line()


def test_a_script_that_stops_on_its_loss_is_followed_to_its_real_end(project):
    project.write("""
    best, patience = 99.0, 0
    for number in range(150):
        loss = forward((x[:32], x[:32, :4].argmax(1)))
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        patience = 0 if loss.item() < best else patience + 1
        best = min(best, loss.item())
        if patience > 30:
            break
    """)
    verdict = project.verdict("long_run", mode="bf16", budget=10)
    assert verdict.outcome == "passed"
    names = "loss_error", "gradient_error", "update_error"
    errors = dict.fromkeys(names, pytest.approx(0, abs=0.05))
    assert verdict.metrics == {"steps": 150, "trained_steps": 150, **errors}


HEALTHY = {
    "a new model for each fold": """
    for fold in range(2):
        model = nn.Sequential(nn.Linear(16, 4)).cuda()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
        train(epochs=8)
    """,
    "actions that an earlier step has sampled": """
    for number in range(30):
        with torch.no_grad(), torch.autocast("cuda"):
            actions = model(x.cuda()).float().softmax(-1).multinomial(1)[:, 0]
        for rows in torch.randperm(256).split(64):
            step((x[rows], actions[rows]))
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(project, name):
    project.write(HEALTHY[name])
    verdict = project.verdict("long_run", mode="bf16", budget=5)
    assert verdict.outcome == "passed" and "were compared" in verdict.series["covered"]["long_run"]


def test_a_served_script_is_checked_at_its_largest_production_input(project):
    text = """
    model = nn.Linear(16, 16).half().cuda()
    with torch.no_grad():
        for length in range(2, int(sys.argv[-1]) if sys.argv[1:] else 9):
            outputs = model(torch.randn(length**2, 16).half().cuda())
            print((outputs.abs() * 10).sum().item())  # fault
    """
    project.write(text, DATA)
    verdict = project.verdict("full_size", full_size_args="60")
    assert verdict.outcome == "failed" and verdict.findings[0].line == project.marked_line()


def test_a_tensor_that_is_updated_by_hand_from_a_scaled_gradient_fails(project):
    project.write("""
    centres = torch.randn(64, device="cuda", requires_grad=True)
    for inputs, labels in loader:
        optimizer.zero_grad()
        scaler.scale(forward((inputs, labels)) + 1e-6 * centres.square().sum()).backward()
        scaler.step(optimizer), scaler.update()
        with torch.no_grad():
            centres -= centres.grad
        centres.grad = None
    """)
    assert project.verdict("parity").outcome == "failed"
