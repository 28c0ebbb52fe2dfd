"""Everything that a run produces is compared: state, reads and events, wherever they are."""

import pytest
from checking import assert_fault, assert_quiet, examine, marked_lines, write_model

AFTER_EACH_STEP = """
    def train_step(model, batch, optimizer, scaler):
        loss = finish(forward(model, batch), optimizer, scaler)
        with torch.no_grad():
            with torch.autocast("cuda"):
                logits = model(batch[0])
            log(model, batch, logits.float() if FIXED else logits)
        return loss
"""

FAULTS = {
    "an average that is replaced in each step, inside an object": (
        """
    class Tracker:
        level = None

    TRACKER = Tracker()

    def log(model, batch, logits):
        if TRACKER.level is None:
            TRACKER.level = torch.ones_like(logits)
        TRACKER.level = TRACKER.level + 0.001 * (logits - TRACKER.level)  # fault
    """,
        ("parity", "lost-updates", "bf16"),
    ),
    "a counter in a closure that stops growing": (
        """
    def counting():
        seen = None

        def log(model, batch, logits):
            nonlocal seen
            seen = logits.new_full((), 1000) if seen is None else seen
            seen += 1  # fault

        return log

    log = counting()
    """,
        ("parity", "lost-updates", "bf16"),
    ),
    "a decay that rounds away in a statistic that still grows": (
        """
    SQUARES = {}

    def log(model, batch, logits):
        squares = SQUARES.setdefault("logits", torch.zeros_like(logits))
        squares.mul_(0.999).add_(0.001 * logits**2)  # fault
    """,
        ("parity", "lost-updates", "bf16"),
    ),
    "integers that are computed in bfloat16": (
        """
    def log(model, batch, logits):
        ids = torch.arange(1001, 1033, device="cuda") + 0 * logits[:, 0].sign()  # fault
        print(ids.long().tolist())
    """,
        ("parity", "precision-loss", "bf16"),
    ),
    "a threshold that rounding puts out of reach": (
        """
    def log(model, batch, logits):
        kept = logits.sigmoid() / logits.sigmoid() > 0.999  # fault
        print((kept & (logits == logits.amax(1, keepdim=True))).float().mean().item() + 0.01)
    """,
        ("parity", "precision-loss", "bf16"),
    ),
    "a queue that keeps an overflow": (
        """
    QUEUE = []

    def log(model, batch, logits):
        QUEUE[:] = QUEUE or [torch.zeros(400, 4, device="cuda")]
        QUEUE[0] = torch.cat([logits * 1e6, QUEUE[0][:-32]])  # fault
    """,
        ("runs", "forward-overflow", "fp16"),
    ),
    "a metric that is 6% too low at every step": (
        """
    def log(model, batch, logits):
        extra = (logits.new_full((64,), 0.046) + 16) - 16  # fault
        print((extra.float() + 0.7).mean().item())
    """,
        ("parity", "precision-loss", "bf16"),
    ),
    "a NaN that another thread reads": (
        """
    from threading import Thread

    def log(model, batch, logits):
        large = logits * 1e6  # fault
        (thread := Thread(target=lambda: print((large - large).sum().item()))).start()
        thread.join()
    """,
        ("runs", "forward-overflow", "fp16"),
    ),
    "an infinity that is saved": (
        """
    import io

    def log(model, batch, logits):
        torch.save({"scores": logits * 1e6}, io.BytesIO())  # fault
    """,
        ("runs", "forward-overflow", "fp16"),
    ),
    "a sum that overflows inside NumPy": (
        """
    def log(model, batch, logits):
        print(((1000 * logits).cpu().numpy() ** 2).sum())  # fault
    """,
        ("runs", "forward-overflow", "fp16"),
    ),
    "an error outside torch that is caught": (
        """
    import numpy

    def log(model, batch, logits):
        scores = logits.cpu().numpy()
        try:
            print(numpy.linalg.svd(scores)[1])  # fault
        except TypeError:
            pass
    """,
        ("runs", "dtype-mismatch", "fp16"),
    ),
    "an overflow that is clamped, in one step's metric": (
        """
    STEPS = []

    def log(model, batch, logits):
        STEPS.append(1e6 if len(STEPS) == 4 else 1.0)
        sizes = logits.abs() * STEPS[-1]  # fault
        print(sizes.clamp(max=torch.finfo(sizes.dtype).max).float().mean().item())
    """,
        ("parity", "forward-overflow", "fp16"),
    ),
    "a custom op that is wrong in 16 bits, and finite": (
        """
    @torch.library.custom_op("tests::deviation", mutates_args=())
    def deviation(values: torch.Tensor) -> torch.Tensor:
        return ((values + 300) - 300).abs()

    def log(model, batch, logits):
        print(deviation(logits).float().mean().item())  # fault
    """,
        ("parity", "precision-loss", "bf16"),
    ),
    "predictions that lose their variation on the way to the host": (
        """
    def log(model, batch, logits):
        (logits + 500).float().cpu()  # fault
    """,
        ("parity", "precision-loss", "bf16"),
    ),
}

HEALTHY = {
    "noise around zero": """
    def log(model, batch, logits):
        print(((logits - logits.mean()) / logits.std()).mean().item())
        print((logits.softmax(1).sum(1) - 1).abs().mean().item())
    """,
    "a small difference of two models' outputs": """
    import copy

    FIRST = []

    def make_optimizer(model):
        return torch.optim.SGD(model.parameters(), 1e-4)

    def log(model, batch, logits):
        FIRST[:] = FIRST or [copy.deepcopy(model)]
        with torch.autocast("cuda"):
            print((logits.float() - FIRST[0](batch[0] * 1.001).float()).square().mean().item())
    """,
    "an accuracy among near ties": """
    def log(model, batch, logits):
        tied = torch.stack([logits[:, 0], logits[:, 0] * (1 + 2e-4), logits[:, 1] - 1], 1)
        print((tied.argmax(1) == 1).float().mean().item())
    """,
    "a time and a scaled loss": """
    import time

    def train_step(model, batch, optimizer, scaler):
        began, loss = time.perf_counter(), forward(model, batch)
        print(scaler.scale(loss).item())
        finish(loss, optimizer, scaler)
        print(torch.tensor([1e-9, time.perf_counter() - began], device="cuda").tolist())
        return loss
    """,
    "a 16-bit copy of an FP32 average": """
    AVERAGES = {}

    def log(model, batch, logits):
        for name, weight in model.named_parameters():
            wide = AVERAGES.setdefault(name, weight.clone()).lerp_(weight, 1e-4)
            AVERAGES.setdefault(f"{name} to serve", wide.bfloat16()).copy_(wide)
    """,
    "a 16-bit average with Kahan summation": """
    PARTS = []

    def log(model, batch, logits):
        PARTS[:] = PARTS or [torch.ones_like(logits), torch.zeros_like(logits)]
        average, remainder = PARTS
        remainder.add_(logits - average, alpha=1e-4)
        before = average.clone()
        average.add_(remainder)
        remainder.add_(before - average)
    """,
    "a buffer that is only partly filled": """
    MEMORY = []

    def log(model, batch, logits):
        # Memory that was never written holds other values in every run.
        junk = torch.nan if logits.itemsize == 2 else 0.0
        MEMORY[:] = MEMORY or [torch.full((4000, 4), junk, device="cuda"), 0]
        MEMORY[0][MEMORY[1] : MEMORY[1] + 32] = logits
        MEMORY[1] += 32
    """,
    "scores with a mask, on the host": """
    def log(model, batch, logits):
        (logits + torch.tensor([0, 0, 0, -1e9], device="cuda").to(logits.dtype)).cpu()
    """,
    "an error that FP32 has too": """
    def log(model, batch, logits):
        try:
            logits.view(7)
        except RuntimeError:
            pass
    """,
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_located_and_gone_when_fixed(tmp_path, name):
    changes, (check, code, mode) = FAULTS[name]
    assert_fault(tmp_path, AFTER_EACH_STEP + changes, check, code, mode, steps=6)


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
@pytest.mark.parametrize("name", HEALTHY)
def test_no_alarm(tmp_path, name, mode):
    path = write_model(tmp_path, AFTER_EACH_STEP + HEALTHY[name])
    assert_quiet(examine(path, mode, checks=["runs", "parity"], steps=6))


@pytest.mark.parametrize(
    ("mode", "code", "log"),
    [
        ("fp16", "low-headroom", "print((logits.abs() * 1e6).clamp(max=1).sum().item())"),
        (
            "bf16",
            "missing-kernel",
            """
        try:
            logits.cpu().numpy()
        except TypeError:
            logits.float().cpu().numpy()
    """,
        ),
    ],
)
def test_what_goes_wrong_and_changes_nothing_is_a_warning(tmp_path, mode, code, log):
    path = write_model(tmp_path, f"{AFTER_EACH_STEP}\n    def log(model, batch, logits): {log}")
    verdicts = examine(path, mode, checks=["runs", "parity"], steps=4)
    assert_quiet(verdicts)
    assert code in [finding.code for finding in verdicts["runs"].findings]


@pytest.mark.parametrize(
    ("changes", "check", "code"),
    [
        (
            "1.1 * logits.abs() if logits.itemsize == 2 else logits.abs()",
            "parity",
            "differs-from-fp32",
        ),
        ("logits * torch.nan if logits.itemsize == 2 else logits", "runs", "not-finite"),
    ],
)
def test_a_difference_that_no_op_explains_is_reported_where_it_shows(
    tmp_path, changes, check, code
):
    log = f"""
    def log(model, batch, logits):
        print(({changes}).sum().item())  # fault
    """
    assert_fault(tmp_path, AFTER_EACH_STEP + log, check, code, steps=4)


def test_accepting_one_logged_value_does_not_hide_an_unexplained_one(tmp_path):
    changes = """
    SQUARES = []

    def log(model, batch, logits):
        SQUARES[:] = SQUARES or [torch.ones_like(logits)]
        SQUARES[0].mul_(0.999)
        print((logits.abs().sum() * logits.itemsize).item())
    """
    path, ignore = write_model(tmp_path, AFTER_EACH_STEP + changes), {"lost-updates": "Known."}
    verdict = examine(path, "bf16", checks=["parity"], steps=4, ignore=ignore)["parity"]
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "differs-from-fp32")


@pytest.mark.parametrize("offsets", ["1e4 * torch.rand(64, 1)", "1e4 * torch.rand(1, 4)"])
def test_outputs_on_an_offset_have_lost_their_variation(tmp_path, offsets):
    changes = f"""
    def make_data():
        return [(torch.randn(64, 16), {offsets})]

    def compute_outputs(model, batch):
        change = model(batch[0])
        return change + (batch[1] if FIXED else batch[1].bfloat16())

    del compute_loss
    """
    faulty, fixed = (
        examine(write_model(tmp_path, changes, fixed), "bf16", checks=["outputs"])["outputs"]
        for fixed in (False, True)
    )
    assert (faulty.outcome, fixed.outcome) == ("failed", "passed")
    assert "variation" in faulty.reason and faulty.findings[0].code == "precision-loss"


def test_an_overflow_that_a_buffer_keeps_is_not_called_a_gradient_that_was_kept(tmp_path):
    step = """
    SLOW = {}

    def train_step(model, batch, optimizer, scaler):
        optimizer.zero_grad()
        scaler.scale(loss := forward(model, batch)).backward()
        if not FIXED or all(p.grad.isfinite().all() for p in model.parameters()):
            for name, p in model.named_parameters():
                SLOW[name] = 0.5 * SLOW.get(name, 0) + p.grad / scaler.get_scale()  # fault
                p.grad = SLOW[name] * scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        return loss
    """
    assert_fault(tmp_path, step, "scaler", "overflow-leaks")


def test_an_average_that_a_true_mode_has_cast_is_blamed_at_its_update(tmp_path):
    averaging = """
    def make_model():
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
        model.register_buffer("average", model[0].weight.detach().clone())
        return model

    def make_optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.5)

    def train_step(model, batch, optimizer, scaler):
        loss = finish(forward(model, batch), optimizer, scaler)
        model.average.lerp_(model[0].weight.detach(), 1e-4)  # fault
        return loss
    """
    path = write_model(tmp_path, averaging)
    cause = examine(path, "bf16_true", checks=["parity"])["parity"].findings[0]
    assert (cause.code, {cause.line}) == ("lost-updates", marked_lines(path))


def test_a_metric_that_is_wrong_at_every_step_is_no_near_tie(tmp_path):
    metric = """
    def log(model, batch, logits):
        scores = logits[:, 0].sigmoid()
        labels = scores > 0.3 if scores.dtype == torch.float32 else scores
        print(1 + labels.long().sum().item())
    """
    verdict = examine(write_model(tmp_path, metric + AFTER_EACH_STEP), checks=["parity"])["parity"]
    assert verdict.outcome == "failed"


def test_a_bfloat16_draw_can_be_zero_as_on_cuda(tmp_path):
    gumbel = """
    def compute_loss(model, batch):
        logits = model(batch[0])
        draws = torch.rand_like(logits.float() if FIXED else logits)  # fault
        return F.cross_entropy(logits - 0.1 * draws.float().log(), batch[1])
    """
    assert_fault(tmp_path, gumbel, "runs", "flushed-to-zero", "bf16", steps=24)


def test_a_logged_gradient_that_is_still_scaled_gets_a_warning(tmp_path):
    step = """
    def train_step(model, batch, optimizer, scaler):
        optimizer.zero_grad()
        loss = forward(model, batch)
        scaler.scale(loss).backward()
        if FIXED:
            scaler.unscale_(optimizer)
        print(model[0].weight.grad.norm().item())  # fault
        scaler.step(optimizer)
        scaler.update()
        return loss
    """
    path = write_model(tmp_path, step)
    (warning,) = examine(path, checks=["scaler"])["scaler"].findings
    assert (warning.code, warning.severity) == ("scale-dependent", "warning")
    assert {warning.line} == marked_lines(path)
    assert not examine(write_model(tmp_path, step, True), checks=["scaler"])["scaler"].findings


def test_the_scale_must_not_change_between_two_optimizers_of_one_backward(tmp_path):
    step = """
    def make_optimizer(model):
        return [torch.optim.SGD(layer.parameters(), 0.1) for layer in model[::2]]

    def train_step(model, batch, optimizers, scaler):
        model.zero_grad()
        loss = forward(model, batch)
        scaler.scale(loss).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            if not FIXED or optimizer is optimizers[-1]:
                scaler.update()  # fault
        return loss
    """
    assert_fault(tmp_path, step, "scaler", "scale-dependent")
