"""The recorder under Lightning, transformers' Trainer and Accelerate, with no change to them."""

import pytest
from recording import PARTS

LIGHTNING = (
    PARTS
    + """
import lightning as L
from lightning.pytorch.plugins import MixedPrecision


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = network(), 0

    def training_step(self, batch, index):
        x, labels = batch
        logits = self.net(x).flatten(0, 1)
        loss = F.cross_entropy(logits, labels.flatten(), reduction=REDUCTION)  # loss
        self.log("loss", loss, prog_bar=True)
        self.seen += 1
        return loss

    def validation_step(self, batch, index):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(loud=None, ignored=None, **options):
    data = [(batch(n == loud), torch.randint(8, (4, 8))) for n in range(12)]
    if ignored:
        data[ignored][1].fill_(-100)
    trainer = L.Trainer(
        max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False, accelerator="cpu", gradient_clip_val=1.0, **options
    )
    loaders = (torch.utils.data.DataLoader(each, batch_size=None) for each in (data, data[:2]))
    with recording():
        trainer.fit(model, *loaders)


REDUCTION = "sum" if MENDED else "mean"
model = Task()
FP16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))
"""
)
TRAINER = (
    PARTS
    + """
import transformers as hf


def fit(data, **options):
    arguments = hf.TrainingArguments(
        "out", num_train_epochs=1, per_device_train_batch_size=2, report_to=[], save_strategy="no",
        disable_tqdm=True, use_cpu=True, bf16=True, train_sampling_strategy="sequential", **options
    )
    trainer = hf.Trainer(model, arguments, train_dataset=data)
    trainer.remove_callback(hf.PrinterCallback)
    with recording():
        trainer.train()  # train

"""
)
ACCELERATE = """
from accelerate import Accelerator
from accelerate.utils import GradScalerKwargs

with contextlib.nullcontext() if torch.cuda.is_available() else ampcheck.virtual_gpu("t4"):
    scaling = GradScalerKwargs(init_scale=256.0)
    accelerator = Accelerator(
        mixed_precision="fp16", gradient_accumulation_steps=2, kwargs_handlers=[scaling]
    )
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    with recording():
        for index in range(12):
            with accelerator.accumulate(model):
                x = batch(index == 6).to(accelerator.device)
                accelerator.backward(F.mse_loss(model(x), x[..., :8]))
                optimizer.step()
                optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Accelerate keeps its precision and device for the whole process."""
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def place(incident):
    return incident.step, incident.finding.line, incident.finding.module


def test_lightning_in_float16_with_accumulation(project):
    project.write("fit(loud=6, plugins=[FP16], accumulate_grad_batches=2)", LIGHTNING)
    project.run_both_ways(lambda names: names["model"].seen)
    assert place(project.only_incident()) == (3, project.line("scores"), "net.2")


def test_lightning_in_bfloat16_whose_step_runs_inside_the_optimizers(project):
    project.write("fit(ignored=7, precision='bf16-mixed')", LIGHTNING).run_both_ways()
    assert place(project.only_incident()) == (7, project.line("loss"), None)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["loud=6, plugins=[FP16]", "ignored=7, precision='bf16-mixed'"])
def test_lightnings_incidents_replay_until_they_are_mended(project, fault):
    project.write(f"fit({fault})", LIGHTNING).run()
    project.replay(status=1)
    project.mend()
    project.replay(status=0)


OWN_MODEL = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, labels):
            with torch.autocast("cpu", torch.float16):
                return {"loss": F.mse_loss(self.net(x).float(), labels)}

    model = Model()
    data = [{"x": (x := batch(n == 13)[0]), "labels": x[:, :8]} for n in range(24)]
    fit(data, gradient_accumulation_steps=2)
"""
LLAMA = """
    config = hf.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = hf.LlamaForCausalLM(config)
    model.model.embed_tokens.weight.data[63] = 3e38
    words = torch.randint(63, (12, 8))
    words[8, 3] = 63
    fit([{"input_ids": each, "labels": each} for each in words], gradient_checkpointing=True)
"""


def test_trainer_with_accumulation(project):
    project.write(OWN_MODEL, TRAINER).run_both_ways()
    assert place(project.only_incident()) == (3, project.line("scores"), "net.2")


def test_trainer_with_a_model_of_the_librarys_names_the_line_in_the_library(project):
    project.write(LLAMA, TRAINER).run_both_ways()
    incident = project.only_incident()
    assert place(incident) == (4, project.line("train"), "model.norm")
    assert incident.finding.library_file.endswith("modeling_llama.py") and incident.scope


@pytest.mark.slow
def test_trainers_incident_replays_until_it_is_mended(project):
    project.write(OWN_MODEL, TRAINER).run()
    assert 'keep_fp32(model, "net.2") (tried' in project.replay(status=1)
    project.mend()
    project.replay(status=0)


def test_accelerate_in_float16_on_a_virtual_gpu(project):
    project.write(ACCELERATE, PARTS).run()
    assert place(project.only_incident()) == (3, project.line("scores"), "2")


@pytest.mark.slow
def test_accelerates_incident_replays_on_the_jobs_own_kind_of_gpu(project):
    project.write(ACCELERATE, PARTS).run()
    assert "on a virtual t4 (simulated)" in project.replay(status=1)
    project.mend()
    project.replay(status=0)


@pytest.mark.slow
def test_a_pretrained_model_is_built_on_the_meta_device_under_trainer(project, monkeypatch):
    monkeypatch.setattr("ampcheck.recorder.capture.MOST_BYTES", 45_000)
    project.write(LLAMA.replace("3e38", "torch.nn.init.normal_(torch.empty(32))"), TRAINER)
    project.edit(
        "model = hf.LlamaForCausalLM(config)",
        """if not os.path.exists("saved"):
    hf.LlamaForCausalLM(config).save_pretrained("saved")
model = hf.LlamaForCausalLM.from_pretrained("saved")
model.model.layers[1].mlp.up_proj.weight.data.fill_(3e38)""",
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with monkeypatch.context() as patch:
        patch.setenv("USE_HUB_KERNELS", "NO")
        project.run()
    assert project.only_incident().scope.module == "model.layers.1"
    project.edit("fit([", "assert model.lm_head.weight.is_meta\nfit([")
    assert "in module `model.layers.1` alone" in project.replay(status=1)
