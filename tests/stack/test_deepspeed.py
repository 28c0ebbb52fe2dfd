"""The recorder under DeepSpeed's ZeRO 1 to 3, on two real ranks."""

import importlib.util

import pytest
from recording import PARTS, Project

from ampcheck.recorder.folder import read_folder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"),
]
JOB = (
    PARTS
    + """
os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed
import torch.distributed as dist

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
dist.init_process_group("gloo")


def train(stage, loud=None):
    torch.manual_seed(0)
    model = network()
    zero = {"stage": stage, "reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        config={
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": 2,
            "fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1},
            "zero_optimization": zero | {"stage3_param_persistence_threshold": 0},
        },
    )
    torch.manual_seed(dist.get_rank())
    losses = []
    for index in range(24):
        x = batch(is_loud=(index, dist.get_rank()) == (loud, 1)).half()
        loss = F.mse_loss(engine(x).float(), 3 + x[..., :8].float())
        engine.backward(loss)
        engine.step()
        losses.append(repr(loss.item()))
    return losses, engine.skipped_steps


def compare(stage, loud=None):
    plain = train(stage, loud)
    with recording():
        assert train(stage, loud) == plain
    dist.barrier()
    print(f"skipped {plain[1]}.", flush=True)

"""
)


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    return Project(tmp_path, monkeypatch, capsys)


def torchrun(project):
    options = "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"
    return project.python("-m", "torch.distributed.run", *options, "train.py")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_skips_are_routine_and_one_ranks_overflow_is_named_by_replay(project, stage):
    done = torchrun(project.write(f"compare({stage}, loud=18)", JOB))
    assert done.stderr.count("): error ") == 1 and "switched" not in done.stderr, done.stderr
    assert project.only_incident().step == 9
    for recording in read_folder(project.box):
        skips = sum(row.skipped for row in recording.rows)
        assert skips > 1 and f"skipped {skips}." in done.stdout
        assert recording.curves[-1].gradient_norm[1] > 0
    assert f"train.py:{project.line('scores')} in module `2`" in project.replay(status=1)
    project.edit("scores = queries @ keys.mT", "scores = (queries / 1e3) @ (keys.mT / 1e3)")
    project.replay(status=0)
