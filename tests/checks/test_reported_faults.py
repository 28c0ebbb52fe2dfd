"""Faults that hide from a plain comparison of losses, most of them after a public bug report.

Each model is our own small reconstruction of the mistake that the report describes.
"""

import pytest
from checking import assert_fault

VALIDATING = """
    def train_step(model, batch, optimizer, scaler):
        loss = finish(forward(model, batch), optimizer, scaler)
        with torch.no_grad():
            HISTORY.append(validate(model, batch[0]))
        return loss

    HISTORY = []
"""
BOXES = """
    class Detector(nn.Linear):
        def forward(self, x, anchors):
            return anchors.to(self.weight.device), super().forward(x)

    def make_model():
        return Detector(16, 4)

    def make_data():
        corners = CORNER + torch.rand(6, 32, 2) * 100
        boxes = torch.cat([corners, corners + SIZE * (1 + torch.rand(6, 32, 2))], -1)
        return list(zip(torch.randn(6, 32, 16), boxes))

    def predicted(model, batch):
        anchors, offsets = model(*batch)
        offsets = offsets.float() if FIXED else offsets
        return anchors.to(offsets.dtype) + offsets  # fault

    def area(boxes):
        return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])  # fault

    def iou(one, other):
        low, high = one[..., :2].maximum(other[..., :2]), one[..., 2:].minimum(other[..., 2:])
        shared = area(torch.cat([low, high.maximum(low)], -1))
        return shared / (area(one) + area(other) - shared)  # fault
"""

CASES = {
    # A second case of each kind that the first release could not see.
    "one batch whose distances round to zero, under a root": (
        """
    def make_data():
        pairs = [(x, x + torch.randn_like(x)) for x in torch.randn(8, 32, 16)]
        pairs[5][1][0] = pairs[5][0][0] * (1 + 1e-5)
        return pairs

    def compute_loss(model, batch):
        with torch.autocast("cuda", enabled=not FIXED):
            apart = model(batch[0]) - model(batch[1])  # fault
        return apart.float().square().sum(1).sqrt().mean() + model(batch[0]).square().mean()
    """,
        ("fp16", "scaler", "flushed-to-zero"),
    ),
    "features with a shared offset, which the controls are thrown by too": (
        """
    def make_model():
        model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4))
        nn.init.constant_(model[0].bias, 150.0)
        return ampcheck.keep_fp32(model, "0") if FIXED else model

    def compute_loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])  # fault

    import ampcheck
    """,
        ("bf16", "gradients", "precision-loss"),
    ),
    "a moment that is computed in FP32 and stored in bfloat16": (
        """
    class Rms(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                kind = torch.float32 if FIXED else torch.bfloat16
                square = self.state[p].setdefault("square", torch.zeros_like(p, dtype=kind))
                wide = square.float() * 0.999 + 0.001 * p.grad**2
                square.copy_(wide)  # fault
                p.sub_(1e-4 * p.grad / (wide.sqrt() + 1e-8))

    def make_optimizer(model):
        return Rms(model.parameters(), {})
    """,
        ("bf16", "parity", "lost-updates"),
    ),
    "a validation variance that cancels": (
        VALIDATING
        + """
    def validate(model, x):
        with torch.autocast("cuda"):
            prices = model(x)
        prices = 40 + (prices.float() if FIXED else prices)  # fault
        return ((prices * prices).mean() - prices.mean() ** 2).item()  # fault
    """,
        ("bf16", "parity", "precision-loss"),
    ),
    "an EMA in the weights' dtype (d8ahazard/sd_dreambooth_extension 1415)": (
        """
    AVERAGES = []

    def train_step(model, batch, optimizer, scaler):
        loss = finish(forward(model, batch), optimizer, scaler)
        kind = torch.float32 if FIXED else torch.bfloat16
        with torch.no_grad():
            AVERAGES[:] = AVERAGES or [p.to(kind, copy=True) for p in model.parameters()]
            for average, p in zip(AVERAGES, model.parameters()):
                average.sub_(0.001 * (average - p))  # fault
        return loss
    """,
        ("bf16", "parity", "lost-updates"),
    ),
    "weight decay outside the stochastic rounding (Nerogar/OneTrainer 996)": (
        """
    class Rounding(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                if not FIXED:
                    p.mul_(1 - 1e-4)  # fault
                wide = p.float() * (1 - 1e-4 * FIXED) - 0.3 * p.grad.float()
                if p.dtype == torch.bfloat16:
                    noise = torch.randint_like(wide, 2**16, dtype=torch.int32)
                    wide = (wide.view(torch.int32) + noise & -(2**16)).view(torch.float32)
                p.copy_(wide)

    def make_optimizer(model):
        return Rounding(model.parameters(), {})
    """,
        ("bf16_true", "parity", "lost-updates"),
    ),
    "box areas in float16 (pytorch/vision 3383)": (
        BOXES
        + """
    CORNER, SIZE = 0, 300

    def compute_loss(model, batch):
        return 1 - iou(predicted(model, batch), batch[1] + 20).mean()
    """,
        ("fp16", "parity", "forward-overflow"),
    ),
    "small boxes far from the origin (Megvii-BaseDetection/YOLOX 1592)": (
        BOXES
        + """
    CORNER, SIZE = 800, 6

    def compute_loss(model, batch):
        return 1 - iou(predicted(model, batch), batch[1] + 1).mean()
    """,
        ("bf16", "gradients", "precision-loss"),
    ),
    "a matcher that refuses overflowed costs (open-mmlab/mmdetection 10335)": (
        BOXES
        + """
    from scipy.optimize import linear_sum_assignment

    CORNER, SIZE = 0, 300

    def compute_loss(model, batch):
        boxes = predicted(model, batch)
        costs = -iou(boxes.detach()[:, None], batch[1].to(boxes.dtype)[None])
        _, matches = linear_sum_assignment(costs.float().cpu())
        return F.smooth_l1_loss(boxes, batch[1][matches] + 20)
    """,
        ("fp16", "runs", "forward-overflow"),
    ),
    "a metric over the whole validation split (datamol-io/graphium 406)": (
        VALIDATING
        + """
    def validate(model, x):
        with torch.autocast("cuda"):
            errors = (model(x.repeat(100, 1)) - 8).abs()
        return (errors.float() if FIXED else errors).sum() / errors.numel()  # fault
    """,
        ("fp16", "runs", "forward-overflow"),
    ),
    "an epsilon that is added to 1, for an exact match (ultralytics/yolov5 2376)": (
        """
    def compute_loss(model, batch):
        output = model(batch[0])
        with torch.no_grad():
            overlap = ((output.float() if FIXED else output) * 50).sigmoid()
            alpha = (1 - overlap) / ((1 + 1e-6) - overlap)  # fault
        return F.cross_entropy(output * alpha, batch[1])
    """,
        ("fp16", "gradients", "precision-loss"),
    ),
    "timesteps in the model's dtype (modelscope/DiffSynth-Studio 562)": (
        """
    def make_data():
        return list(torch.rand(6, 32) * 1000)

    def compute_loss(model, time):
        step = time if FIXED else time.bfloat16()  # fault
        angles = step.float()[:, None] * torch.logspace(0, -3, 8, device=time.device)
        return F.mse_loss(model(torch.cat([angles.sin(), angles.cos()], 1))[:, 0], time.sin())
    """,
        ("bf16", "gradients", "precision-loss"),
    ),
    "indices that inherit the distances' dtype (RosettaCommons/foundry 236)": (
        """
    def make_data():
        return [(x, x[:, :4].argmax(1)) for x in torch.randn(4, 3000, 16)]

    def compute_loss(model, batch):
        logits = model(batch[0])
        kind = torch.float32 if FIXED else logits.dtype
        rows = torch.arange(2000, device=logits.device, dtype=kind).long()  # fault
        return F.cross_entropy(logits[rows], batch[1][:2000])
    """,
        ("bf16", "gradients", "precision-loss"),
    ),
    "a running sum of losses that stops growing (pytorch/xla 2425)": (
        VALIDATING
        + """
    def validate(model, x):
        with torch.autocast("cuda"):
            losses = model(x).abs().sum(1)
        losses = losses if FIXED else losses.bfloat16()
        total = losses.new_full((), 0) + 1000 * losses[0]  # What earlier batches gave.
        for loss in losses.repeat(2):
            total += loss  # fault
        return (total - 1000 * losses[0]).item()  # fault

    AMPCHECK = {"steps": 4}
    """,
        ("bf16", "parity", "precision-loss"),
    ),
    "a tally of hits that stops growing": (
        VALIDATING
        + """
    def validate(model, x):
        with torch.autocast("cuda"):
            scores = model(x)
        hits = torch.tensor(4096.0, device="cuda").to(torch.float32 if FIXED else scores.dtype)
        for rows in scores.split(2):
            hits += (rows.amax(1) > -9).sum()  # fault
        return (hits - 4096).item()  # fault

    AMPCHECK = {"steps": 4}
    """,
        ("bf16", "parity", "precision-loss"),
    ),
    "the sine of an angle whose cosine rounds to 1, as in ArcFace": (
        """
    def compute_loss(model, batch):
        features = F.normalize(model(batch[0]).float())
        centres = F.normalize(features.detach() + 0.01 * features.detach().roll(1, 1))
        with torch.autocast("cuda", enabled=not FIXED):
            cosines = features @ centres.T  # fault
        sines = (1 - cosines.pow(2)).clamp(0, 1).sqrt()
        logits = 4 * (0.88 * cosines - 0.48 * sines)
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))
    """,
        ("fp16", "gradients", "precision-loss"),
    ),
    "a focal loss whose probability rounds to 1": (
        """
    def compute_loss(model, batch):
        logits = model(batch[0]) + 10
        chances = (logits.float() if FIXED else logits).sigmoid()  # fault
        right = torch.ones_like(logits, dtype=torch.float32) * chances
        return ((1 - right) ** 0.5).mean() + F.cross_entropy(logits - 10, batch[1])
    """,
        ("fp16", "gradients", "precision-loss"),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_fault_is_caught_located_and_gone_when_fixed(tmp_path, name):
    changes, (mode, check, code) = CASES[name]
    assert_fault(tmp_path, changes, check, code, mode)
