"""The checks on scripts that DeepSpeed's engine trains, on two virtual GPUs."""

import importlib.util
import json

import pytest
from checking import NUMERIC, assert_quiet
from scripting import DATA, Project

from ampcheck.cases.locate import locate_script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"),
]
ENGINE = """
    import json
    import deepspeed

    model = nn.Sequential(nn.Linear(16, 33), nn.GELU(), nn.Linear(33, 4))
    model[0].bias.requires_grad = False
    trained = [each for each in model.parameters() if each.requires_grad]
    config = json.loads('{config}')
    engine, *_ = deepspeed.initialize(model=model, model_parameters=trained, config=config)
    dtype = torch.float16 if "fp16" in config else torch.bfloat16
    forgets = engine.fp16_enabled() and not engine.zero_optimization()  # To scale the loss.
    torch.manual_seed(engine.global_rank)
    for inputs, labels in [*loader] * 9:
        logits = engine(inputs.to(engine.device, dtype))
        wide = logits.float()
        wide.register_hook(lambda grad: grad * (engine.optimizer.loss_scale if forgets else 1))
        loss = F.cross_entropy(wide, labels.to(engine.device))
        engine.backward(loss)
        {between}
        engine.step()
"""


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    folders = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("s")
    project = Project(*folders, imports="import deepspeed, accelerate, lightning")
    yield project
    project.close()


@pytest.fixture
def project(shared_project, monkeypatch):
    return shared_project.enter(monkeypatch)


def write(project, mode, stage, between="", optimizer="AdamW", rate=1e-3, **zero):
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "gradient_accumulation_steps": 2,
        mode: {"enabled": True},
        "optimizer": {"type": optimizer, "params": {"lr": rate}},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2000, **zero},
    }
    project.write(ENGINE.format(config=json.dumps(config), between=between), DATA)


def test_every_stage_trains_alike_in_fp32(project):
    curves = []
    for stage in range(4):
        write(project, "bf16", stage, optimizer="SGD", rate=1.0)
        verdict = project.verdict("parity", mode="bf16", world_size=2, steps=3)
        curves.append(verdict.series["reference_loss"])
    assert curves[1:] == [pytest.approx(curves[0], rel=1e-5)] * 3


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_healthy_job_passes_and_is_compared(project, stage, mode):
    write(project, mode, stage)
    verdicts = project.examine(NUMERIC, mode, world_size=2, steps=4)
    assert_quiet(verdicts)
    assert 0 < verdicts["gradients"].metrics["gradient_error"] < 0.02
    assert [f.message for each in verdicts.values() for f in each.findings] == []
    assert verdicts["scaler"].outcome == ("passed" if mode == "fp16" else "skipped")
    assert verdicts["runs"].series["covered"]["stand_ins"] == "DeepSpeed's fused_adam"


@pytest.mark.parametrize("optimizer", ["Adam", "Lion"])
def test_an_offloaded_optimizer(project, optimizer):
    write(project, "bf16", 2, optimizer=optimizer, offload_optimizer={"device": "cpu"})
    assert_quiet(project.examine(NUMERIC, "bf16", world_size=2, steps=3))


def test_without_zero_the_engine_itself_forgets_to_scale(project):
    write(project, "fp16", 0)
    path = project.source.path
    path.write_text(path.read_text().replace("if forgets", "if False"))
    cause = project.verdict("gradients", world_size=2, steps=3).findings[0]
    assert cause.code == "unscaled-loss" and "zero_optimization.stage" in cause.fix


def test_the_scaler_inside_torch_autocast_is_an_error_that_names_it(project):
    write(project, "fp16", 1)
    autocast = '"torch_autocast": {"enabled": true, "dtype": "float16"}'
    path = project.source.path
    path.write_text(path.read_text().replace('"fp16": {"enabled": true}', autocast))
    verdict = project.verdict("runs", world_size=2, steps=3)
    assert verdict.outcome == "error" and "inside DeepSpeed's torch_autocast" in verdict.reason


def test_lamb(project):
    write(project, "fp16", 0, optimizer="Lamb", rate=1e-2)
    verdicts = project.examine(["runs", "parity"], world_size=2, steps=4)
    assert_quiet(verdicts)
    assert verdicts["runs"].series["covered"]["stand_ins"] == "DeepSpeed's fused_lamb"


@pytest.mark.parametrize(("mode", "stage"), [("fp16", 0), ("bf16", 2), ("fp16", 3)])
def test_late_steps_of_a_healthy_job_are_compared(project, mode, stage):
    write(project, mode, stage)
    verdict = project.verdict("long_run", mode=mode, world_size=2, steps=4, budget=1)
    assert_quiet({"long_run": verdict})
    assert verdict.metrics["steps"] == 36
    assert "were compared from step" in verdict.series["covered"]["long_run"]


def test_a_late_overflow_is_reached_by_skipping(project):
    write(project, "fp16", 2)
    text = project.source.path.read_text().replace("* 9:", "* 80:")
    late = "if engine.global_steps >= 300: logits = logits * 1e6 / 1e6  # fault\n    wide = "
    project.source.path.write_text(text.replace("wide = ", late))
    verdict = project.verdict("long_run", world_size=2, steps=4, budget=3)
    assert verdict.outcome == "failed" and verdict.findings[0].line == project.marked_line()


def test_clipping_scaled_gradients_depends_on_deepspeeds_scale(project):
    write(project, "fp16", 0, "nn.utils.clip_grad_norm_(trained, 1.0)  # fault")
    verdict = project.verdict("scaler", world_size=2, steps=4)
    assert verdict.outcome == "failed" and "depends on the loss scale" in verdict.reason


def test_time_and_memory_are_skipped_with_the_reason(project):
    write(project, "bf16", 2)
    for verdict in project.examine(["memory", "speed"], "bf16", world_size=2).values():
        assert verdict.outcome == "skipped" and "DeepSpeed" in verdict.reason


def test_its_launcher(tmp_path):
    (tmp_path / "train.py").touch()
    source = locate_script("deepspeed --include localhost:2,3,5 train.py --lr 1", tmp_path)
    assert (source.ranks, source.rank_option, source.arguments) == (
        3,
        "--local_rank",
        ("--lr", "1"),
    )


UNDER_ACCELERATE = """
    from accelerate import Accelerator, DeepSpeedPlugin

    plugin = DeepSpeedPlugin(zero_stage=2)
    plugin.deepspeed_config["zero_optimization"]["reduce_bucket_size"] = 2000
    accelerator = Accelerator(mixed_precision="bf16", deepspeed_plugin=plugin)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), loader
    )
    for epoch in range(9):
        for inputs, labels in loader:
            accelerator.backward(F.cross_entropy(model(inputs.bfloat16()).float(), labels))
            optimizer.step()
            optimizer.zero_grad()
"""
UNDER_LIGHTNING = """
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))

        def training_step(self, batch):
            return F.cross_entropy(self.layers(batch[0]).float(), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    strategy = lightning.pytorch.strategies.DeepSpeedStrategy(stage=2, reduce_bucket_size=2000)
    options = {"devices": 2, "precision": "bf16-true", "max_epochs": 9, "logger": False}
    lightning.Trainer(strategy=strategy, **options).fit(Classifier(), loader)
"""


@pytest.mark.parametrize("script", [UNDER_ACCELERATE, UNDER_LIGHTNING], ids=["accel", "lightning"])
def test_under_a_framework(project, script):
    """Lightning starts its second rank itself."""
    project.write(script, DATA)
    ranks = {"gpus": 2} if script is UNDER_LIGHTNING else {"world_size": 2}
    verdicts = project.examine(NUMERIC, "bf16", steps=3, **ranks)
    assert_quiet(verdicts)
    assert verdicts["gradients"].metrics["gradient_error"] > 0
