"""Every kind of row fails a real model that has its fault, and passes the fixed one."""

import pytest
from checking import assert_quiet, examine, marked_lines, write_model

from ampcheck.checks import _judging

AFTER = """
    def train_step(model, batch, optimizer, scaler):
        loss = finish(forward(model, batch), optimizer, scaler)
        with torch.no_grad():
            with torch.autocast("cuda"):
                logits = model(batch[0])
            after(model, logits.float() if FIXED else logits)
        return loss
"""
OWN_OPTIMIZER = """
    class Own(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                update(p, self.state[p], torch.float32 if FIXED else torch.bfloat16)

    def make_optimizer(model):
        return Own(model.parameters(), {})
"""
SERVED = """
    del compute_loss

    def compute_outputs(model, batch):
        logits = model(batch[0])
        return served(logits.float() if FIXED else logits)
"""

# By the row's kind, its test and words from its reason: the check, the mode and the model.
ROWS = {
    ("loss", "ERROR", "the loss is"): (
        "parity",
        "bf16",
        """
    def compute_loss(model, batch):
        logits = model(batch[0])
        chances = logits.float().softmax(1).gather(1, batch[1][:, None]) / 100
        return -(chances + torch.finfo(torch.float32 if FIXED else logits.dtype).eps).log().mean()
    """,
    ),
    ("gradient", "ERROR", "differs"): (
        "gradients",
        "bf16",
        """
    def compute_loss(model, batch):
        logits = model(batch[0])
        return F.cross_entropy((logits.float() if FIXED else logits) + 300 - 300, batch[1])  # fault
    """,
    ),
    ("gradient", "UNDERFLOW", "is zero"): (
        "gradients",
        "fp16",
        """
    def make_scaler():
        return torch.amp.GradScaler(init_scale=2.0**24 if FIXED else 1.0)

    def compute_loss(model, batch):
        return 1e-6 * F.cross_entropy(model(batch[0]), batch[1])
    """,
    ),
    ("state", "STALL", "has moved"): (
        "parity",
        "bf16",
        OWN_OPTIMIZER
        + """
    def update(p, state, dtype):
        moved = p.to(dtype) - 1e-4 * p.grad.to(dtype)  # fault
        p.add_(moved.float() - p.to(dtype).float())
    """,
    ),
    ("state", "BIAS", "more or less"): (
        "parity",
        "bf16",
        OWN_OPTIMIZER
        + """
    def update(p, state, dtype):
        rate = (p.new_ones((), dtype=dtype) + 0.005) - 1
        p.sub_(p.grad * rate.float())
    """,
    ),
    ("state", "ERROR", "changed differently"): (
        "parity",
        "bf16",
        OWN_OPTIMIZER
        + """
    def update(p, state, dtype):
        direction = ((p.grad / p.grad.norm()).to(dtype) + 16) - 16
        p.sub_(1e-3 * F.normalize(direction.float().flatten(), dim=0).view_as(p))
    """,
    ),
    ("state", "ERROR", "level differs"): (
        "parity",
        "bf16",
        AFTER
        + """
    def make_model():
        model = nn.Linear(16, 4)
        model.register_buffer("level", torch.zeros(4))
        return model

    def after(model, logits):
        model.level += ((logits + 300) - 300).abs().mean(0)  # fault
    """,
    ),
    ("state", "EVENT", "has not decayed"): (
        "parity",
        "bf16",
        OWN_OPTIMIZER
        + """
    def update(p, state, dtype):
        decayed = (p.to(dtype) * 0.9997).float()  # fault
        exact = decayed + (p - p.to(dtype).float()) - 0.1 * p.grad
        p.copy_((exact.view(torch.int32) & -4).view(torch.float32))
    """,
    ),
    ("decay", "STALL", "decays"): (
        "parity",
        "bf16",
        OWN_OPTIMIZER
        + """
    def update(p, state, dtype):
        square = state.setdefault("square", torch.zeros_like(p, dtype=dtype))
        square.lerp_((p.grad**2).to(dtype), 0.001)  # fault
        p.sub_(1e-5 * p.grad / (square.float().sqrt() + 1e-8) + 1e-7 * torch.randn_like(p))
    """,
    ),
    ("variable", "STALL", "writes has moved"): (
        "parity",
        "bf16",
        AFTER
        + """
    class Average:
        value = None

    def after(model, logits):
        if Average.value is None:
            Average.value = torch.ones_like(logits)
        Average.value = Average.value + 0.001 * (logits - Average.value)  # fault
    """,
    ),
    ("variable", "ERROR", "LATEST[0] differs"): (
        "parity",
        "bf16",
        AFTER
        + """
    LATEST = []

    def after(model, logits):
        LATEST[:] = [((logits + 300) - 300).float()]  # fault
    """,
    ),
    ("variable", "NON_FINITE", "TOTAL"): (
        "runs",
        "fp16",
        AFTER
        + """
    TOTAL = []

    def after(model, logits):
        TOTAL[:] = TOTAL or [torch.zeros(32, 4, device="cuda")]
        TOTAL[0] += logits * 1e6  # fault
    """,
    ),
    ("read", "ERROR", "is off by"): (
        "parity",
        "bf16",
        AFTER
        + """
    LOGGED = []

    def after(model, logits):
        size = ((logits + 300) - 300).abs().mean()  # fault
        LOGGED.append((size * len(LOGGED)).item())
    """,
    ),
    ("read", "BIAS", "one direction"): (
        "parity",
        "bf16",
        AFTER
        + """
    def after(model, logits):
        extra = (logits.new_full((64,), 0.046) + 16) - 16  # fault
        print((extra.float() + 0.7).mean().item())
    """,
    ),
    ("read", "SPREAD", "of its variation"): (
        "parity",
        "bf16",
        AFTER
        + """
    def after(model, logits):
        (logits + 20).float().cpu()  # fault
    """,
    ),
    ("read", "NON_FINITE", "is infinite"): (
        "runs",
        "fp16",
        AFTER
        + """
    def after(model, logits):
        print((logits.abs() * 1e6).max().item())  # fault
    """,
    ),
    ("read", "EVENT", "NumPy warns"): (
        "runs",
        "fp16",
        AFTER
        + """
    def after(model, logits):
        print(((1000 * logits).cpu().numpy() ** 2).sum())  # fault
    """,
    ),
    ("constant", "ERROR", "depends on no weight"): (
        "parity",
        "bf16",
        """
    def make_model():
        model = nn.Linear(16, 4)
        places = torch.arange(1000, 1032).to(torch.float32 if FIXED else torch.bfloat16)  # fault
        model.register_buffer("waves", places.float().sin()[:, None])
        return model

    def compute_loss(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits + 1e-3 * logits * model.waves, batch[1])
    """,
    ),
    ("constant", "ERROR", "positions against"): (
        "parity",
        "bf16",
        """
    def compute_loss(model, batch):
        logits = model(batch[0])
        places = torch.arange(230, 262).to(logits.float() if FIXED else logits)  # fault
        mixed = F.scaled_dot_product_attention(*[logits[None]] * 3, places[:, None] >= places)
        return F.cross_entropy(logits + 1e-3 * mixed[0], batch[1])
    """,
    ),
    ("constant", "ERROR", "`scaled_dot_product_attention` with shape"): (
        "parity",
        "bf16",
        """
    def compute_loss(model, batch):
        logits = model(batch[0])
        places = torch.arange(230, 262).to(logits.float() if FIXED else logits)  # fault
        heads = logits[None, None]  # With four dimensions, the kernel is a fused one.
        mixed = F.scaled_dot_product_attention(heads, heads, heads, places[:, None] >= places)
        return F.cross_entropy(logits + 1e-3 * mixed[0, 0], batch[1])
    """,
    ),
    ("read", "ERROR", "a count"): (
        "parity",
        "bf16",
        AFTER
        + """
    def after(model, logits):
        count = torch.full((), 250, dtype=logits.dtype, device="cuda")
        for _ in range(100):
            count += 1  # fault
        print(count.item())
    """,
    ),
    ("read", "ERROR", "element 1"): (
        "parity",
        "bf16",
        AFTER
        + """
    def after(model, logits):
        small = (logits.abs().mean() / 100 + 20) - 20  # fault
        print(torch.stack([logits.abs().sum(), small]).tolist())
    """,
    ),
    ("read", "SPREAD", " against "): (
        "parity",
        "bf16",
        AFTER
        + """
    def after(model, logits):
        print([year.item() for year in logits[:, 0] + 2020])  # fault
    """,
    ),
    ("variable", "STALL", "optimizer[1]"): (
        "parity",
        "bf16",
        """
    def make_optimizer(model):
        return torch.optim.AdamW(model.parameters()), {}

    def train_step(model, batch, made, scaler):
        loss = finish(forward(model, batch), made[0], scaler)
        weight = model[0].weight.detach().to(torch.float32 if FIXED else torch.bfloat16)
        made[1].setdefault("average", weight.clone()).lerp_(weight, 0.001)  # fault
        return loss
    """,
    ),
    ("scores", "SPREAD", "scores of `topk`"): (
        "parity",
        "bf16",
        """
    def compute_loss(model, batch):
        logits = model(batch[0])
        scores = (logits.float() if FIXED else logits) + 100  # fault
        gates = logits.gather(1, scores.topk(2).indices)
        return F.cross_entropy(logits, batch[1]) + 1e-4 * gates.mean()
    """,
    ),
    ("output", "ERROR", "differs"): (
        "outputs",
        "bf16",
        SERVED
        + """
    def served(logits):
        return (logits + 300) - 300  # fault
    """,
    ),
    ("output", "SPREAD", "lost its variation"): (
        "outputs",
        "bf16",
        SERVED
        + """
    def served(logits):
        return logits + 300  # fault
    """,
    ),
    ("output", "NON_FINITE", "infinite"): (
        "outputs",
        "fp16",
        SERVED
        + """
    def served(logits):
        return logits * 1e6  # fault
    """,
    ),
}


@pytest.mark.parametrize("row", ROWS, ids=" ".join)
def test_the_row_fails_its_fault_and_passes_the_fix(tmp_path, monkeypatch, row):
    (kind, test, words), (check, mode, changes) = row, ROWS[row]
    faults, judge = [], _judging.judge

    def noting(table):
        faults.extend(judge(table).faults)
        return judge(table)

    monkeypatch.setattr(_judging, "judge", noting)
    path = write_model(tmp_path, changes)
    verdict = examine(path, mode, checks=check, steps=6)[check]
    assert verdict.outcome == "failed" and words in verdict.reason
    assert (faults[0].kind, faults[0].test.name) == (kind, test)
    assert verdict.findings[0].line in marked_lines(path) or not marked_lines(path)
    assert_quiet(examine(write_model(tmp_path, changes, fixed=True), mode, checks=check, steps=6))


WEIGHTS_IN_BF16 = """
    def make_model():
        return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).bfloat16()

    def update(p, state, dtype):
        change = -1e-3 * p.grad.float()
"""
ROUNDING = """
        noise = torch.randint_like(p, NOISE, dtype=torch.int32)
        bits = (p.float() + change).view(torch.int32) + noise
        p.copy_((bits & -65536).view(torch.float32))
"""
KAHAN = """
        rest, before = state.setdefault("rest", torch.zeros_like(p)).add_(change), p.clone()
        rest.add_(before - p.add_(rest))
"""


@pytest.mark.parametrize(
    ("update", "outcome"),
    [
        (KAHAN, "passed"),
        (ROUNDING.replace("NOISE", "65536"), "passed"),
        (ROUNDING.replace("NOISE", "256"), "failed"),
    ],
    ids=["Kahan summation", "stochastic rounding", "truncation"],
)
def test_16_bit_weights_must_move_as_fp32s_do_on_average(tmp_path, update, outcome):
    path = write_model(tmp_path, OWN_OPTIMIZER + WEIGHTS_IN_BF16 + update)
    verdict = examine(path, "bf16", checks="parity")["parity"]
    assert verdict.outcome == outcome, verdict.reason


def test_stochastic_rounding_of_a_moment_is_right_on_average(tmp_path):
    stochastic = """
    def update(p, state, dtype):
        square = state.setdefault("square", torch.zeros_like(p, dtype=dtype))
        exact = square.float().lerp(p.grad**2, 0.001)
        noise = torch.randint_like(exact, 65536, dtype=torch.int32)
        if square.itemsize == 2:
            exact = ((exact.view(torch.int32) + noise) & -65536).view(torch.float32)
        square.copy_(exact)
        p.sub_(1e-5 * p.grad / (exact.sqrt() + 1e-8))
    """
    path = write_model(tmp_path, OWN_OPTIMIZER + stochastic)
    assert_quiet(examine(path, "bf16", checks="parity", steps=6))


@pytest.mark.parametrize(
    ("log", "told"),
    [
        ("print((logits.softmax(1).sum(1) - 1).abs().mean().item())", "FP32's own rounding"),
        ("print(logits.sum().item()) if logits.itemsize == 2 else None", "does not read it"),
        ("[print(value.item()) for value in logits.repeat(3, 1).flatten()]", "too many"),
    ],
)
def test_what_was_not_compared_is_listed_with_its_reason(tmp_path, log, told):
    path = write_model(tmp_path, f"{AFTER}\n    def after(model, logits): {log}")
    verdict = examine(path, "bf16", checks="parity", steps=3, require_coverage=True)["parity"]
    (note,) = (finding for finding in verdict.findings if finding.code == "not-compared")
    assert verdict.outcome == "passed" and told in note.message and "model.py" in note.message


def test_a_loss_that_is_zero_by_construction_gets_no_error_in_percent(tmp_path):
    policy = """
    def compute_loss(model, batch):
        logits = model(batch[0])
        rewards = batch[0][:, 0].to(logits.dtype)
        chosen = logits.log_softmax(1).gather(1, batch[1][:, None])[:, 0]
        return -((chosen - chosen.detach()).exp() * (rewards - rewards.mean())).mean()
    """
    verdict = examine(write_model(tmp_path, policy), "bf16", checks="parity", steps=6)["parity"]
    assert (verdict.outcome, verdict.metrics["loss_drift"]) == ("passed", None)
    assert "zero by construction" in verdict.findings[0].message
    assert "%" not in verdict.findings[0].message


def test_a_crash_from_later_weights_that_fp32_does_not_share_is_a_fault(tmp_path):
    changes = """
    FIRST = []

    def make_model():
        model = nn.Linear(16, 4)
        FIRST.append(model.bias.detach().clone().cuda())
        return model

    def compute_loss(model, batch):
        logits = model(batch[0])
        FIRST.append(None)
        assert len(FIRST) > 2 or logits.itemsize == 4 or model.bias.equal(FIRST[0])
        return F.cross_entropy(logits, batch[1])
    """
    verdict = examine(write_model(tmp_path, changes), "bf16", checks="gradients")["gradients"]
    assert verdict.outcome == "failed" and "With the weights that FP32 had" in verdict.reason


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "mask",
    [
        "~is_later",
        "zeros.masked_fill(is_later, lowest)",
        "zeros.masked_fill(is_later, lowest / 2)",
        "zeros.masked_fill(is_later, -1e4 if logits.dtype == torch.float16 else -1e9)",
        "zeros.masked_fill(is_later, lowest) + 2 * distances",
    ],
)
def test_a_mask_may_have_another_value_in_each_dtype(tmp_path, mask, mode):
    changes = f"""
    def compute_loss(model, batch):
        logits = model(batch[0])
        places = torch.arange(32, device=logits.device)
        distances = places - places[:, None]
        is_later, lowest = distances > 0, torch.finfo(logits.dtype).min
        heads, zeros = logits[None, None], logits.new_zeros(32, 32)
        mask = {mask}
        mixed = F.scaled_dot_product_attention(heads, heads, heads, mask)
        return F.cross_entropy(logits + mixed[0, 0], batch[1])
    """
    assert_quiet(examine(write_model(tmp_path, changes), mode, checks="parity", steps=4))
