"""FSDP2 and FSDP1 in scripts, on real ranks: healthy ones pass, and their faults are found."""

import pytest
from checking import assert_quiet
from scripting import Project
from sharding import IMPORTS, TIMESTEPS, examine, line_of

QUICK = {"checks": ["runs", "gradients"], "steps": 3}
META = """
mesh = dist.device_mesh.init_device_mesh("cuda", (2,))
assert torch.cuda.current_device() == dist.get_rank()
with torch.device("meta"):
    model = Network()
fsdp2(model, mesh=mesh).to_empty(device="cuda")
assert not model.head.weight.to_local().any()  # Not whatever the memory held.
for module in model.modules():
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
first, second = model.blocks[0].down.weight.full_tensor().chunk(2)
assert not first.equal(second)
with torch.no_grad():
    loss_of(model)  # This leaves the root's weights gathered.
train(model, fused=True)
"""
CHECKPOINTED = """
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
start()
model = fsdp1(Network(), use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)
checkpoint_wrapper.apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, Block))
train(model, passes=2)
"""
POSITIONS = """
class Positions(Network):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.linspace(0.1, 1, 16))

    def forward(self, position):
        angles = position[:, None].float() * self.rates.float()
        return super().forward(angles.sin().to(self.head.weight.dtype))


def loss_of(model):
    position = torch.randint(2000, (32,), device="cuda")
    return F.mse_loss(model(position).float(), position.sin())


start()
train(fsdp1(Positions(), MixedPrecision(BF16, FP32, buffer_dtype=None if FIXED else BF16)))
"""
# Each pass after the first adds less than half of bfloat16's spacing, so all of them are lost.
ONE_LONG_BATCH = """
from itertools import cycle

PASSES = 64
weights = cycle([1.0] + [SHORT] * (PASSES - 1))


class Small(nn.Linear):
    blocks = ()


def loss_of(model):
    return model(torch.ones(1, 16, device="cuda")).float().sum() * next(weights)


start()
"""


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("fsdp"), tmp_path_factory.mktemp("s"), IMPORTS)
    yield project
    project.close()


@pytest.fixture
def project(shared_project, monkeypatch):
    return shared_project.enter(monkeypatch)


def assert_fault(project, text, check, code, mark, fix, mode="bf16", **settings):
    """The faulty script fails `check` at the marked line, and passes it with that fix."""
    options = {"checks": [check], "steps": 3} | settings
    verdict = examine(project, text, mode, **options)[check]
    assert verdict.outcome == "failed", verdict.reason
    cause = verdict.findings[0]
    assert (cause.code, cause.line) == (code, line_of(project, mark)), cause
    assert fix in cause.fix
    repaired = examine(project, text, mode, fixed=True, **options)[check]
    assert repaired.outcome == "passed", repaired.reason


@pytest.mark.parametrize(
    "text",
    [
        "start(); train(fsdp2(Network().cuda()), passes=2, clips=True)",
        "start(); train(fsdp1(Network(), use_orig_params=True), passes=2, clips=True)",
        META,
        CHECKPOINTED,
    ],
    ids=["fsdp2", "fsdp1", "meta", "checkpointed"],
)
def test_a_healthy_script_passes(project, text):
    assert_quiet(examine(project, text, **QUICK))


def test_a_plain_scaler_serves_fsdp2(project):
    model = "fsdp2(Network().cuda(), MixedPrecisionPolicy(FP16, FP32))"
    verdicts = examine(project, f"start(); train({model}, torch.amp.GradScaler())", "fp16")
    assert {verdict.outcome for verdict in verdicts.values()} == {"passed"}


def test_a_plain_scaler_on_flat_shards(project):
    text = """
    start()
    scaler = ShardedGradScaler() if FIXED else torch.amp.GradScaler()  # fault
    train(fsdp1(Network(), MixedPrecision(FP16, FP32)), scaler, clips=True)
    """
    assert_fault(project, text, "scaler", "ranks-diverge", "fault", "ShardedGradScaler", "fp16")


def test_inputs_that_fsdp2_rounds(project):
    policy = "MixedPrecisionPolicy(BF16, FP32, cast_forward_inputs=not FIXED)"
    text = f"{TIMESTEPS}train(fsdp2(Timed().cuda(), {policy}))"
    assert_fault(project, text, "gradients", "precision-loss", "fsdp2", "cast_forward_inputs=False")


def test_inputs_that_fsdp1_rounds(project):
    policy = "MixedPrecision(BF16, FP32, cast_root_forward_inputs=not FIXED)"
    text = f"{TIMESTEPS}train(fsdp1(Timed(), {policy}))"
    assert_fault(project, text, "gradients", "precision-loss", "fsdp1", "cast_root_forward_inputs")


def test_inputs_beyond_float16(project):
    policy = "MixedPrecisionPolicy(FP16, FP32, cast_forward_inputs=not FIXED)"
    text = TIMESTEPS.replace("* 1000", "* 100_000")
    text += f"train(fsdp2(Timed().cuda(), {policy}), torch.amp.GradScaler(init_scale=256.0))"
    assert_fault(project, text, "runs", "forward-overflow", "fsdp2", "cast_forward_inputs", "fp16")


def test_buffers_that_the_policy_rounds(project):
    assert_fault(project, POSITIONS, "parity", "precision-loss", "fsdp1", "buffer_dtype")


def test_gradients_summed_in_16_bits(project):
    policy = "MixedPrecisionPolicy(BF16, FP32 if FIXED else BF16)"
    text = (
        f"SHORT = 0.003{ONE_LONG_BATCH}train(fsdp2(Small(16, 2).cuda(), {policy}), passes=PASSES)"
    )
    fix = "reduce_dtype=torch.float32"
    assert_fault(project, text, "gradients", "precision-loss", "fsdp2", fix, steps=1)


def test_fsdp1_accumulates_in_16_bits_whatever_it_reduces_in(project):
    text = f"""SHORT = 0.003{ONE_LONG_BATCH}
if FIXED:
    accumulating = lambda model, is_last: nullcontext()
train(fsdp1(Small(16, 2)), passes=PASSES)
"""
    fix = "without no_sync()"
    assert_fault(project, text, "gradients", "precision-loss", "no_sync", fix, steps=1)


def test_a_long_sum_within_the_limit_is_a_warning(project):
    model = "fsdp2(Small(16, 2).cuda(), MixedPrecisionPolicy(BF16, BF16))"
    text = f"SHORT = 0.0003{ONE_LONG_BATCH}train({model}, passes=PASSES)"
    verdict = examine(project, text, checks=["gradients"], steps=1)["gradients"]
    assert verdict.outcome == "passed", verdict.reason
    (warning,) = verdict.findings
    assert (warning.severity, warning.code) == ("warning", "precision-loss")
    assert "2 ranks and 64 backward passes" in warning.message
