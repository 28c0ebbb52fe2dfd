"""The `full_size` check finds what only the production size shows, and raises no false alarm."""

import pytest
from checking import complaints, examine, marked_lines, write_model

import ampcheck
from ampcheck.cli import main
from ampcheck.errors import InputError

SUM_OVER_THE_BATCH = """
def train_step(model, batch, optimizer, scaler):
    with torch.autocast("cuda"):
        logits = model(batch[0])
        loss = F.cross_entropy(logits, batch[1])
    chances = (logits.float() if FIXED else logits).sigmoid()
    return finish(loss + (40 * chances).sum() / chances.numel(), optimizer, scaler)  # fault
"""
POSITIONS = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)

    def forward(self, tokens, positions):
        positions = positions.to(torch.float32 if FIXED else torch.bfloat16)  # fault
        return self.head(self.embed(tokens) + positions.float().sin()[..., None])

make_model = Model

def make_data():
    return [(tokens, torch.arange(12).expand(4, -1)) for tokens in torch.randint(16, (3, 4, 12))]

def compute_loss(model, batch):
    return F.cross_entropy(model(*batch).flatten(0, 1), batch[0].flatten())
"""


def full_size(path, mode="fp16", **settings):
    return examine(path, mode, checks=["full_size"], steps=4, **settings)["full_size"]


@pytest.mark.parametrize(
    ("changes", "mode", "size", "told"),
    [
        (SUM_OVER_THE_BATCH, "fp16", {"batch_size": 2048}, "2,048 x 16"),
        (POSITIONS, "bf16", {"batch_shape": (2, 1500)}, "2 x 1,500"),
    ],
    ids=["batch", "length"],
)
def test_a_fault_shows_only_at_the_production_size(tmp_path, changes, mode, size, told):
    path = write_model(tmp_path, changes)
    assert complaints(examine(path, mode, checks=["runs", "parity", "gradients"], steps=4)) == {}
    verdict = full_size(path, mode, **size)
    assert verdict.outcome == "failed" and told in verdict.reason
    assert verdict.findings[0].line in marked_lines(path) and verdict.findings[0].tried
    assert full_size(write_model(tmp_path, changes, fixed=True), mode, **size).outcome == "passed"


def test_an_accepted_fault_passes(tmp_path):
    path = write_model(tmp_path, SUM_OVER_THE_BATCH)
    verdict = full_size(path, batch_size=2048, ignore={"forward-overflow": "known"})
    assert verdict.outcome == "passed" and verdict.findings[0].accepted


def test_without_a_size_a_growing_total_is_a_warning_with_the_batch_that_overflows(tmp_path):
    path = write_model(tmp_path, SUM_OVER_THE_BATCH)
    report = ampcheck.check(path, profiles="a100", modes="fp16", steps=4)
    assert "full_size" not in [result.check for result in report.results]
    (warning,) = [each for each in report.findings if "grows with the batch" in each.message]
    batch = int(warning.message.rpartition("batch of ")[2].split()[0].replace(",", ""))
    assert warning.code == "low-headroom" and warning.line in marked_lines(path)
    assert full_size(path, batch_size=batch // 2).outcome == "passed"
    assert full_size(path, batch_size=2 * batch).outcome == "failed"
    told = " ".join(str(report).split())
    assert "first 4 steps, on a batch of 32 x 16, at a learning rate of 0.001" in told
    assert "Give its size and length with `batch_shape` and `total_steps`" in told


def test_a_size_beyond_the_budget_loses_examples_before_length(tmp_path):
    path = write_model(tmp_path, POSITIONS, fixed=True)
    verdict = full_size(path, "bf16", batch_shape=(2**22, 600), budget=2)
    assert verdict.outcome == "passed"
    assert "reached only a batch of" in verdict.findings[0].message
    assert verdict.findings[0].message.endswith(" x 600.")


def test_a_size_that_fp32_refuses_is_not_checked(tmp_path):
    verdict = full_size(write_model(tmp_path), batch_shape=(64, 99))
    assert verdict.outcome == "skipped" and "FP32 fails too" in verdict.reason


def test_require_coverage_fails_a_size_that_was_not_compared(tmp_path):
    path, required = write_model(tmp_path), {"batch_shape": (64, 99), "require_coverage": True}
    verdict = full_size(path, **required)
    assert verdict.outcome == "failed" and "FP32 fails too" in verdict.findings[0].message
    assert full_size(path, ignore={"not-checked": "known"}, **required).outcome == "skipped"


def test_a_model_on_the_meta_device_is_left_out(tmp_path):
    changes = "def make_model(): return nn.Linear(16, 4, device='meta')"
    verdict = full_size(write_model(tmp_path, changes), batch_size=64)
    assert verdict.outcome == "skipped" and "meta device" in verdict.reason


def test_memory_is_estimated_at_the_production_length(tmp_path):
    path = write_model(tmp_path, POSITIONS, fixed=True)
    peaks = [
        examine(path, checks=["memory"], batch_shape=(64, length))["memory"].metrics["peak_mib"]
        for length in (2**14, 2**16)
    ]
    assert 3 < peaks[1] / peaks[0] < 4


@pytest.mark.parametrize("shape", ["16 x 0", (), "big", (2.5, 3)])
def test_a_wrong_shape_is_a_clear_error(tmp_path, shape):
    with pytest.raises(InputError, match=r"batch_shape .* such as \(16, 4096\)"):
        full_size(write_model(tmp_path), batch_shape=shape)


def test_the_fix_command_mends_what_only_the_production_size_shows(tmp_path, monkeypatch):
    changes = """
    AMPCHECK = {"steps": 3, "batch_size": 4096, "checks": ["runs", "full_size"]}

    class Pool(nn.Module):
        def forward(self, x):
            return x + torch.ones(1, len(x), device=x.device) @ (x.abs() * 200) / len(x) / 200

    def make_model():
        return nn.Sequential(nn.Linear(16, 32), Pool(), nn.Linear(32, 4))
    """
    monkeypatch.chdir(tmp_path)
    path = write_model(tmp_path, changes)
    assert main(["fix", str(path), "--profile", "a100", "--mode", "fp16"]) == 0
    assert '"1"' in (tmp_path / "amp_fix.py").read_text().replace("'", '"')


def test_a_step_that_does_not_fit_names_its_largest_tensors_and_gives_no_speed_up(tmp_path):
    changes = """
    def make_model():
        return nn.Linear(16, 200_000, device="meta")

    def compute_loss(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1])  # fault
    """
    path = write_model(tmp_path, changes)
    options = {"modes": "bf16", "checks": ["memory", "speed"], "world_size": 512}
    report = ampcheck.check(path, profiles="a100", batch_size=2**17, **options)
    memory, speed = report.results
    assert memory.findings[0].line in marked_lines(path) and "512 ranks" in memory.reason
    assert speed.outcome == "skipped" and "does not fit" in speed.reason
    assert "No fault found" not in str(ampcheck.check(path, batch_size=2**17, **options))


def test_a_gradient_behind_a_tiny_layer_scale_is_no_fault_at_a_larger_batch(tmp_path):
    changes = """
    class Block(nn.Linear):
        def __init__(self):
            super().__init__(16, 16)
            self.scale = nn.Parameter(torch.full((16,), 1e-8))

        def forward(self, x):
            return x + self.scale * super().forward(x)

    def make_model():
        return nn.Sequential(Block(), nn.Linear(16, 4))
    """
    verdicts = examine(write_model(tmp_path, changes), checks=["full_size"], batch_size=512)
    assert verdicts["full_size"].outcome == "passed", verdicts["full_size"].reason
