"""fastai needs torchvision and so torch's CUDA build. `nox -s fastai` runs this."""

from importlib.util import find_spec

import pytest
from checking import assert_quiet
from scripting import DATA, Project

pytestmark = pytest.mark.skipif(not find_spec("fastai"), reason="`nox -s fastai` installs fastai.")

IMPORTS = "from fastai.vision.all import DataLoaders, GradientClip, Learner\n"
LEARNER = """
data = DataLoaders.from_dsets(list(dataset), list(dataset)[:32], bs=32, num_workers=0).cuda()
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))

def loss(logits, labels):
    return F.cross_entropy(logits, labels)

Learner(data, model, loss_func=loss).to_fp16().fit_one_cycle(20)
"""


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("s"), IMPORTS)
    yield project
    project.close()


def test_to_fp16_passes(project):
    project.write(LEARNER, start=DATA + IMPORTS)
    verdicts = project.examine(["runs", "parity", "gradients", "scaler", "memory"], steps=12)
    assert_quiet(verdicts)
    assert verdicts["scaler"].outcome == "passed"


def test_an_overflow_in_the_loss_is_found(project):
    overflow = "logits.half().add(20).mul(1e4).float().mean()  # fault"
    project.write(LEARNER.replace("F.cross_entropy(logits, labels)", overflow), DATA + IMPORTS)
    cause = project.verdict().findings[0]
    assert (cause.code, cause.line) == ("forward-overflow", project.marked_line())
