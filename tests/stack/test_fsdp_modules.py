"""A model module with `sharding = "fsdp"`."""

from checking import assert_quiet, examine, write_model

SHARDED = {"world_size": 2, "sharding": "fsdp", "steps": 3}
LAYERS = """
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.layers[2].weight = self.layers[1].weight
        self.norm, self.head = nn.BatchNorm1d(16), nn.Linear(16, 4)

    def forward(self, x):
        assert not torch.is_autocast_enabled("cuda")
        for layer in self.layers:
            x = x + F.gelu(layer(x))
        return self.head(self.norm(x))


def make_model():
    return Tied()


def compute_loss(model, batch):
    assert hasattr(model.layers[0].weight, "placements")
    return F.cross_entropy(model(batch[0]), batch[1])
"""
TIMESTEPS = """
class Timed(nn.Linear):
    def forward(self, time):
        angles = time.float()[:, None] * torch.linspace(0.1, 1, 16, device=time.device)
        return super().forward(angles.sin().to(self.weight.dtype))


def make_model():
    return Timed(16, 2)


def compute_loss(model, batch):
    time = (batch[0][:, 0] * 1000).round()
    return F.mse_loss(model(time.long() if FIXED else time)[:, 0], time.sin())
"""


def test_layers_tied_weights_and_batch_norm_pass_with_no_autocast(tmp_path):
    assert_quiet(examine(write_model(tmp_path, LAYERS), "fp16", **SHARDED))


def test_the_policy_rounds_a_modules_inputs(tmp_path):
    options = {"mode": "bf16", "checks": ["gradients"], **SHARDED}
    verdict = examine(write_model(tmp_path, TIMESTEPS), **options)["gradients"]
    assert verdict.outcome == "failed"
    cause = verdict.findings[0]
    assert cause.code == "precision-loss" and "FSDP's policy rounds" in cause.message
    assert_quiet(examine(write_model(tmp_path, TIMESTEPS, fixed=True), **options))
