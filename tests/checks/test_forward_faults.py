"""Faults in a model's arithmetic. Each has a faulty and a fixed form."""

import pytest
from checking import assert_fault, examine, write_model

FAULTS = {}


def fault(name, check, code, changes, mode="fp16"):
    FAULTS[name] = changes, check, code, mode


fault(
    "bce on probabilities",
    "runs",
    "banned-op",
    """
    def compute_loss(model, batch):
        logits, target = model(batch[0]), F.one_hot(batch[1], 4).float()
        if FIXED:
            return F.binary_cross_entropy_with_logits(logits, target)
        return nn.BCELoss()(logits.sigmoid(), target)  # fault
""",
)
fault(
    "mask constant",
    "runs",
    "constant-overflow",
    """
    def compute_loss(model, batch):
        logits = model(batch[0])
        lowest = torch.finfo(logits.dtype).min if FIXED else -1e30
        logits = logits.masked_fill(F.one_hot((batch[1] + 1) % 4, 4).bool(), lowest)  # fault
        return F.cross_entropy(logits, batch[1])
""",
)
fault(
    "scores overflow before they are scaled",
    "runs",
    "forward-overflow",
    """
    def compute_loss(model, batch):
        logits = model(batch[0])
        q = logits + 200
        scores = (q / 400) @ (q / 400).T if FIXED else q @ q.T / 400**2  # fault
        masked = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        return F.cross_entropy(masked.softmax(-1) @ logits, batch[1])
""",
)
for check in "parity", "gradients":
    fault(
        f"an infinite square that makes a norm zero, in {check}",
        check,
        "forward-overflow",
        """
        def compute_loss(model, batch):
            h = model[0](400 * batch[0])
            h = h.float() if FIXED else h
            variance = (h * h).mean(-1, keepdim=True)  # fault
            return F.cross_entropy(model[2](h * variance.rsqrt()), batch[1])
    """,
    )
fault(
    "raw inputs beyond float16",
    "runs",
    "forward-overflow",
    """
    def compute_loss(model, batch):
        prices = batch[0] * 1e5
        logits = model(prices / 1e5 if FIXED else prices)  # fault
        return F.cross_entropy(logits, batch[1])
""",
)
fault(
    "square overflows in a hand-written norm",
    "gradients",
    "forward-overflow",
    """
    def compute_loss(model, batch):
        h = model(batch[0]) * 1000
        h = h.float() if FIXED else h
        variance = (h * h).mean(-1, keepdim=True)  # fault
        return F.cross_entropy(h * torch.rsqrt(variance + 1), batch[1])
""",
)
fault(
    "epsilon on its own line",
    "runs",
    "flushed-to-zero",
    """
    def compute_loss(model, batch):
        logits = model(batch[0])
        excess = (logits.float() if FIXED else logits).sub(50).relu()
        denominator = excess + 1e-9  # fault
        penalty = excess / denominator
        return F.cross_entropy(logits, batch[1]) + penalty.mean()
""",
)
fault(
    "a guard keeps the NaN from backward",
    "runs",
    "flushed-to-zero",
    """
    def train_step(model, batch, optimizer, scaler):
        with torch.autocast("cuda"):
            logits = model(batch[0])
            silent = (logits.float() if FIXED else logits) * 0
            loss = F.cross_entropy(logits + silent / (silent + 1e-9), batch[1])  # fault
        return (finish(loss, optimizer, scaler) if loss.isfinite() else loss).item()
""",
)
fault(
    "log of a saturated sigmoid",
    "runs",
    "flushed-to-zero",
    """
    def compute_loss(model, batch):
        logits = model(batch[0]) + 9
        p = (logits.float() if FIXED else logits).sigmoid()
        miss = -torch.log(1 - p).mean()  # fault
        return F.cross_entropy(logits, batch[1]) + 0.01 * miss
""",
)
fault(
    "square root of a flushed value, in backward",
    "gradients",
    "flushed-to-zero",
    """
    def compute_loss(model, batch):
        logits = model(batch[0])
        gaps = logits[:, None] - logits[None]
        gaps = gaps.float() if FIXED else gaps
        squares = (gaps * gaps).mean(-1) + 1e-10  # fault
        return F.cross_entropy(logits, batch[1]) + 0.01 * squares.sqrt().mean()
""",
)
fault(
    "sum after the region has ended",
    "parity",
    "forward-overflow",
    """
    def train_step(model, batch, optimizer, scaler):
        with torch.autocast("cuda"):
            p = model(batch[0]).sigmoid().repeat(100, 20)
        p = p.float() if FIXED else p
        share = p[:, 0].float().sum() / p.sum()  # fault
        return finish(1 - 40 * share, optimizer, scaler)
""",
)
fault(
    "positions from a matmul",
    "gradients",
    "precision-loss",
    """
    def compute_loss(model, batch):
        position = 2000 + torch.arange(32.0, device=batch[0].device)[:, None]
        frequency = torch.linspace(0.1, 1, 16, device=position.device)[None]
        angle = position * frequency if FIXED else position @ frequency  # fault
        doubled = torch.cat([angle[:, :8], angle[:, 8:]], -1)
        return F.cross_entropy(model(batch[0] * doubled.cos()), batch[1])
""",
    "bf16",
)
fault(
    "time steps cast to the activations' dtype",
    "gradients",
    "precision-loss",
    """
    def compute_loss(model, batch):
        h = model[0](batch[0])
        steps = torch.arange(900, 932, device=h.device)
        steps = steps.float() if FIXED else steps.to(h.dtype)  # fault
        wave = torch.sin(steps[:, None].float() * torch.linspace(0.5, 1, 32, device=h.device))
        return F.cross_entropy(model[2](h * wave), batch[1])
""",
    "bf16",
)
fault(
    "variance as a difference of means",
    "gradients",
    "precision-loss",
    """
    def compute_loss(model, batch):
        h = model[0](batch[0])
        h = (h.float() if FIXED else h) + 8
        mean = h.mean(-1, keepdim=True)
        variance = (h * h).mean(-1, keepdim=True) - mean * mean  # fault
        return F.cross_entropy(model[2]((h - mean) * variance), batch[1])
""",
    "bf16",
)
fault(
    "a long running sum in bfloat16",
    "parity",
    "precision-loss",
    """
    AMPCHECK = {"steps": 2}

    def compute_loss(model, batch):
        p = model(batch[0]).sigmoid().mean()
        p = p.float() if FIXED else p
        total = torch.zeros_like(p)
        for _ in range(800):
            total = total + p  # fault
        return total / 800
""",
    "bf16",
)
fault(
    "an index that passes through bfloat16",
    "gradients",
    "precision-loss",
    """
    def compute_loss(model, batch):
        logits = model(batch[0])
        labels = (batch[1] + 1000).to(torch.float32 if FIXED else logits.dtype)  # fault
        return F.cross_entropy(logits, labels.long() % 4)
""",
    "bf16",
)
fault(
    "a slow average that is updated in bfloat16",
    "parity",
    "lost-updates",
    """
    def make_model():
        model = nn.Linear(16, 4)
        model.register_buffer("centre", torch.ones(4))
        return model

    def compute_loss(model, batch):
        logits = model(batch[0])
        old = model.centre if FIXED else model.centre.to(logits.dtype)
        model.centre.copy_(0.999 * old + 0.001 * logits.detach().mean(0))  # fault
        return F.cross_entropy(logits - model.centre, batch[1])
""",
    "bf16",
)
fault(
    "indexed write",
    "runs",
    "dtype-mismatch",
    """
    def compute_loss(model, batch):
        logits, rows = model(batch[0]), torch.arange(32, device=batch[0].device)
        out = torch.zeros(32, 4, device=logits.device)
        out.index_add_(0, rows, logits.float() if FIXED else logits)  # fault
        return F.cross_entropy(out, batch[1])
""",
)
fault(
    "custom function without custom_bwd",
    "runs",
    "dtype-mismatch",
    """
    def decorated(decorator):
        return decorator(device_type="cuda") if FIXED else lambda function: function

    class Product(torch.autograd.Function):
        @staticmethod
        @decorated(torch.amp.custom_fwd)
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a.mm(b)

        @staticmethod
        @decorated(torch.amp.custom_bwd)
        def backward(ctx, gradient):
            a, b = ctx.saved_tensors
            return gradient.mm(b.t()), a.t().mm(gradient)  # fault

    def compute_loss(model, batch):
        return F.cross_entropy(model[2](Product.apply(batch[0], model[0].weight.t())), batch[1])
""",
)
fault(
    "no half kernel for a decomposition",
    "runs",
    "missing-kernel",
    """
    def compute_loss(model, batch):
        logits = model(batch[0])
        spectrum = torch.linalg.svdvals(logits.float() if FIXED else logits)  # fault
        return F.cross_entropy(logits, batch[1]) + 0.01 * spectrum[0]
""",
)
fault(
    "half FFT of length 12",
    "runs",
    "missing-kernel",
    """
    def compute_loss(model, batch):
        h = model[0](batch[0])[:, : 16 if FIXED else 12]
        return F.cross_entropy(torch.fft.rfft(h).real[:, :4], batch[1])  # fault
""",
)
fault(
    "bfloat16 to NumPy",
    "runs",
    "missing-kernel",
    """
    def compute_loss(model, batch):
        logits = model(batch[0])
        (logits.float() if FIXED else logits).detach().cpu().numpy()  # fault
        return F.cross_entropy(logits, batch[1])
""",
    "bf16",
)
fault(
    "tensor left on the CPU",
    "runs",
    "device-mismatch",
    """
    def compute_loss(model, batch):
        weight = torch.ones(4, device=batch[0].device if FIXED else None)
        return F.cross_entropy(model(batch[0]), batch[1], weight=weight)  # fault
""",
)
fault(
    "bfloat16 weights",
    "parity",
    "lost-updates",
    """
    def make_model():
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
        return model if FIXED else model.to(torch.bfloat16)  # fault

    def make_optimizer(model):
        return torch.optim.Adam(model.parameters(), lr=1e-5)
""",
    "bf16",
)
fault(
    "moving average in a bfloat16 buffer",
    "parity",
    "lost-updates",
    """
    def make_model():
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
        level = torch.ones(4, dtype=None if FIXED else torch.bfloat16)  # fault
        model.register_buffer("level", level)
        return model

    def compute_loss(model, batch):
        logits = model(batch[0])
        model.level.mul_(0.999).add_(logits.detach().mean(0), alpha=0.001)
        return F.cross_entropy(logits, batch[1])
""",
    "bf16",
)
fault(
    "a frozen bfloat16 teacher that follows by moving average",
    "parity",
    "lost-updates",
    """
    def make_model():
        teacher = nn.Linear(16, 4).requires_grad_(False)
        return nn.ModuleList([nn.Linear(16, 4), teacher if FIXED else teacher.bfloat16()])  # fault

    def compute_loss(model, batch):
        model[1].weight.mul_(0.9995).add_(model[0].weight.detach(), alpha=0.0005)
        return F.cross_entropy(model[0](batch[0]), batch[1])
""",
    "bf16",
)
fault(
    "half parameters under a scaler",
    "runs",
    "half-parameters",
    """
    def make_model():
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
        return model if FIXED else model.half()  # fault
""",
)
fault(
    "updates inside the autocast region",
    "parity",
    "stale-weight-cache",
    """
    def make_optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)

    def train_step(model, batch, optimizer, scaler):
        with torch.autocast("cuda", cache_enabled=not FIXED):
            for _ in range(3):
                loss = F.cross_entropy(model(batch[0]), batch[1])  # fault
                finish(loss, optimizer, scaler)
        return loss
""",
    "bf16",
)
fault(
    "autocast for the wrong device",
    "runs",
    "wrong-device-type",
    """
    def train_step(model, batch, optimizer, scaler):
        with torch.autocast("cuda" if FIXED else "cpu"):  # fault
            loss = compute_loss(model, batch)
        return finish(loss, optimizer, scaler)
""",
    "bf16",
)
fault(
    "forward pass before the region",
    "runs",
    "autocast-unused",
    """
    def train_step(model, batch, optimizer, scaler):
        logits = None if FIXED else model(batch[0])  # fault
        with torch.autocast("cuda"):
            loss = F.cross_entropy(model(batch[0]) if FIXED else logits, batch[1])
        return finish(loss, optimizer, scaler)
""",
)
fault(
    "worker thread loses autocast",
    "runs",
    "autocast-lost-in-thread",
    """
    from concurrent.futures import ThreadPoolExecutor

    def compute_loss(model, batch):
        dtype = torch.get_autocast_dtype("cuda")

        def work():
            if not FIXED:
                return model(batch[0])
            with torch.autocast("cuda", dtype=dtype):
                return model(batch[0])

        with ThreadPoolExecutor(1) as pool:
            logits = pool.submit(work).result()  # fault
        return F.cross_entropy(logits, batch[1])
""",
    "bf16",
)
fault(
    "DataParallel falls back to float16",
    "runs",
    "autocast-lost-in-thread",
    """
    AMPCHECK = {"gpus": 2}

    class Net(nn.Sequential):
        def forward(self, x):
            if not FIXED:
                return super().forward(x)
            with torch.autocast("cuda", dtype=torch.bfloat16):
                return super().forward(x)

    def make_model():
        return nn.DataParallel(Net(nn.Linear(16, 32), nn.Dropout(0.2), nn.Linear(32, 4)))

    def compute_loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])  # fault
""",
    "bf16",
)
fault(
    "activations not moved to the second GPU",
    "runs",
    "device-mismatch",
    """
    AMPCHECK = {"gpus": 2}

    def make_model():
        return nn.ModuleList([nn.Linear(16, 32).to("cuda:0"), nn.Linear(32, 4).to("cuda:1")])

    def compute_loss(model, batch):
        h = model[0](batch[0]).relu()
        logits = model[1](h.to("cuda:1") if FIXED else h)  # fault
        return F.cross_entropy(logits, batch[1].to("cuda:1"))
""",
)
fault(
    "gradients underflow without a scaler",
    "gradients",
    "gradient-underflow",
    """
    def train_step(model, batch, optimizer, scaler):
        loss = 1e-6 * forward(model, batch)
        if FIXED:
            return finish(loss, optimizer, scaler)
        optimizer.zero_grad()
        loss.backward()  # fault
        optimizer.step()
        return loss
""",
)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_located_and_gone_when_fixed(name, tmp_path):
    assert_fault(tmp_path, *FAULTS[name])


@pytest.mark.parametrize(
    ("name", "cancels"),
    [
        ("variance as a difference of means", True),
        ("log of a saturated sigmoid", True),
        ("a long running sum in bfloat16", False),
    ],
)
def test_the_fix_for_a_cancellation_reaches_back_to_its_inputs(name, cancels, tmp_path):
    changes, check, _, mode = FAULTS[name]
    cause = examine(write_model(tmp_path, changes), mode, checks=[check])[check].findings[0]
    assert ("comes too late" in cause.fix) == cancels
