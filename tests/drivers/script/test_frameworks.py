"""The real frameworks, unchanged, on the virtual GPU."""

import pytest
from checking import assert_quiet
from scripting import DATA, Project

IMPORTS = """
import accelerate, lightning
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
"""
LIGHTNING = """
import lightning

class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 4)

    def training_step(self, batch, index):
        return F.cross_entropy(self.second(self.first(batch[0]).tanh()), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

options = dict(max_epochs=99, limit_train_batches=2, limit_val_batches=1, gradient_clip_val=1.0)
trainer = lightning.Trainer(accelerator="gpu", devices=1, precision=PRECISION, **options)
trainer.fit(Classifier(), loader, loader)
"""
TRAINER = """
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(1, 50, (64, 8))]
arguments = TrainingArguments("out", fp16=True, save_steps=1, save_total_limit=1, report_to="none")
model = BertForSequenceClassification(BertConfig(vocab_size=50, **sizes))
Trainer(model, arguments, train_dataset=rows).train()
"""
ACCELERATE = """
import accelerate

accelerator = accelerate.Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
while True:
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(inputs), labels))
            if accelerator.sync_gradients:
                CLIPPER.clip_grad_norm_(model.parameters(), 1.0)  # fault
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("s"), IMPORTS)
    yield project
    project.close()


@pytest.mark.parametrize("precision, mode", [("16-mixed", "fp16"), ("bf16-mixed", "bf16")])
@pytest.mark.slow
def test_lightning(project, precision, mode):
    project.write(LIGHTNING.replace("PRECISION", repr(precision)), start=DATA)
    assert_quiet(project.examine(["runs", "parity", "memory", "scaler"], mode=mode, steps=4))
    assert list(project.path.iterdir()) == [project.source.path]


def test_the_transformers_trainer_saves_and_rotates_checkpoints_elsewhere(project):
    project.write(TRAINER, start=DATA)
    assert_quiet(project.examine(["runs", "parity"], steps=3))
    assert list(project.path.iterdir()) == [project.source.path]


def test_accelerate(project):
    project.write(ACCELERATE.replace("CLIPPER", "accelerator"), start=DATA)
    verdicts = project.examine(steps=4)
    assert_quiet(verdicts)
    assert verdicts["scaler"].outcome == "passed"


def test_clipping_past_accelerate_is_found(project):
    project.write(ACCELERATE.replace("CLIPPER", "nn.utils"), start=DATA)
    cause = project.verdict("scaler", steps=4).findings[0]
    assert (cause.code, cause.line) == ("scaled-gradients-changed", project.marked_line())


UPLOADING = """
import urllib.request
from transformers import TrainerCallback

class Upload(TrainerCallback):
    def on_train_end(self, *args, **kwargs):
        urllib.request.urlopen("http://127.0.0.1:9/upload", b"weights")  # fault

Trainer(model, arguments, train_dataset=rows, callbacks=[Upload]).train()
"""


@pytest.mark.slow
@pytest.mark.parametrize("network", [False, True])
def test_a_trainers_last_callbacks_count_as_last_lines(project, network):
    start = TRAINER.rpartition("Trainer(model")[0].replace("save_steps=1", "max_steps=4")
    project.write(start + UPLOADING, start=DATA)
    note = project.verdict(steps=30, network=network).findings[0]
    assert note.line == project.marked_line() and "send a POST request" in note.message


LATE_LIGHTNING = """
import lightning
from lightning.pytorch.callbacks import ModelCheckpoint

class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 4)

    def training_step(self, batch, index):
        return F.cross_entropy(self.second(self.first(batch[0]).tanh()), batch[1])

    def validation_step(self, batch, index):
        self.log("size", (self.first(batch[0]) * LOUD).abs().mean())  # fault

    def on_load_checkpoint(self, checkpoint):
        LOADING

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

loader = torch.utils.data.DataLoader(torch.utils.data.ConcatDataset([dataset] * 500), 32)
saving = ModelCheckpoint("out", every_n_train_steps=3000, save_last=True)
options = dict(max_epochs=9, val_check_interval=2000, num_sanity_val_steps=0, callbacks=saving)
trainer = lightning.Trainer(accelerator="gpu", devices=1, precision="16-mixed", **options)
trainer.fit(Classifier(), loader, loader, ckpt_path="last")
"""
LATE_TRAINER = """
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

def scores(logits, labels):
    return logits.half() * LOUD  # fault

sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(1, 50, (64, 8))] * 500
arguments = TrainingArguments(
    "out", fp16=True, eval_strategy="steps", gradient_accumulation_steps=2, report_to=[], LOADING
)
model = BertForSequenceClassification(BertConfig(vocab_size=50, **sizes))
metrics = dict(preprocess_logits_for_metrics=scores, compute_metrics=lambda found: {})
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, **metrics)
trainer.train(get_last_checkpoint("out") if os.path.isdir("out") else None)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, restoring, forgetting",
    [
        (LATE_LIGHTNING, "pass", "checkpoint['optimizer_states'][0]['state'].clear()"),
        (LATE_TRAINER, "", "save_only_model=True"),
    ],
    ids=["lightning", "transformers"],
)
def test_a_late_validation_and_checkpoint_are_brought_forward(
    project, script, restoring, forgetting
):
    project.write(script.replace("LOUD", "1e9").replace("LOADING", restoring), start=DATA)
    cause = project.verdict(steps=4).findings[0]
    assert (cause.code, cause.line) == ("forward-overflow", project.marked_line())
    project.write(script.replace("LOUD", "1").replace("LOADING", restoring), start=DATA)
    assert_quiet(project.examine(["runs", "parity", "scaler"], steps=4, require_coverage=True))
    project.write(script.replace("LOUD", "1").replace("LOADING", forgetting), start=DATA)
    assert project.verdict("parity", steps=4).findings[0].code == "resume-differs"
    assert list(project.path.iterdir()) == [project.source.path]
