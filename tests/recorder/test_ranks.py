"""Two real ranks under torchrun, with the incident on rank 1."""

import re

import pytest
from recording import PARTS

from ampcheck.recorder.folder import read_folder

RANKS = (
    PARTS
    + """
import hashlib
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

dist.init_process_group("gloo")
rank = dist.get_rank()


def ddp():
    return nn.parallel.DistributedDataParallel(network())


def fsdp2():
    model, policy = network(), MixedPrecisionPolicy(torch.float16, torch.float32)
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[2], mesh=mesh, mp_policy=policy)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def fsdp1(use_orig_params=False):
    return FullyShardedDataParallel(
        network(), auto_wrap_policy=ModuleWrapPolicy([Attention]), device_id=torch.device("cpu"),
        mixed_precision=MixedPrecision(torch.float16, torch.float32),
        use_orig_params=use_orig_params
    )


class Centre(nn.Module):
    def forward(self, x):
        dist.all_reduce(total := x.detach().mean().nan_to_num().clamp(-1, 1))
        return x - total


def talkative():
    return nn.parallel.DistributedDataParallel(network().append(Centre()))


def train(make_model):
    '''Returns a digest of all that this rank has computed.'''
    torch.manual_seed(0)
    model = make_model()
    torch.manual_seed(rank)
    optimizer = torch.optim.AdamW(model.parameters())
    is_fsdp1 = isinstance(model, FullyShardedDataParallel)
    kind = ShardedGradScaler if is_fsdp1 else torch.amp.GradScaler
    scaler, seen = kind("cpu", init_scale=2.0**20), []
    for step in range(14):
        optimizer.zero_grad()
        for part in range(2):
            x = batch(is_loud=(step, part, rank) == (10, 0, 1))
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x).float(), x[..., :8])
            scaler.scale(loss).backward()
            seen.append(loss.detach())
        scaler.step(optimizer)
        scaler.update()
    seen += [getattr(each, "to_local", each.detach)().detach() for each in model.parameters()]
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in seen)).hexdigest()


def compare(make_model, is_recorded=True):
    plain = train(make_model)
    with recording() if is_recorded else contextlib.nullcontext():
        assert train(make_model) == plain
    dist.barrier()
    print(f"rank {rank} is unharmed", flush=True)
    os._exit(0)

"""
)


@pytest.fixture
def torchrun(project, monkeypatch):
    def run(*command):
        options = "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"
        return project.python("-m", "torch.distributed.run", *options, *command)

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return run


def assert_found_on_rank_1(project, done, is_repeated):
    assert len(re.findall(r"rank \d is unharmed", done.stdout)) == 2
    assert done.stderr.count("): error ") == 1 and "switched" not in done.stderr, done.stderr
    code = "forward-overflow" if is_repeated else "not-finite"
    assert f"ampcheck (rank 1): error {code} at step 10" in done.stderr
    runs = {each.job.rank: each for each in read_folder(project.box)}
    assert not runs[0].incidents and any(row.skipped for row in runs[0].rows)
    incident = project.only_incident()
    assert (incident.finding.line == project.line("scores")) == is_repeated
    assert incident.scope, incident.obstacle


@pytest.mark.parametrize(
    "model",
    [
        "fsdp2",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("ddp", "fsdp1", "lambda: fsdp1(use_orig_params=True)", "talkative")
        ),
    ],
)
def test_the_incident_of_one_rank_is_found_and_no_rank_is_changed(project, torchrun, model):
    project.write(f"compare({model})", RANKS)
    assert_found_on_rank_1(project, torchrun("train.py"), is_repeated=model == "ddp")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ddp", "fsdp2", "fsdp1"])
def test_the_command_records_under_torchrun_and_one_process_replays_it(project, torchrun, model):
    ending = f"train({model})\ndist.barrier()\nprint(f'rank {{rank}} is unharmed')"
    project.write(ending, RANKS)
    done = torchrun("-m", "ampcheck", "record", "--out", "box", "train.py")
    assert_found_on_rank_1(project, done, is_repeated=model == "ddp")
    told = project.replay(status=1)
    assert "at step 10 on rank 1. It happens again" in told
    assert f"train.py:{project.line('scores')} in module `2`" in told
    project.edit("scores = queries @ keys.mT", "scores = (queries / 1e3) @ (keys.mT / 1e3)")
    project.replay(status=0)


@pytest.mark.slow
def test_a_rank_whose_partner_does_not_record_goes_on_and_keeps_the_batch(project, torchrun):
    project.write("compare(fsdp2, is_recorded=rank == 1)", RANKS)
    done = torchrun("train.py")
    assert len(re.findall(r"rank \d is unharmed", done.stdout)) == 2
    assert project.file("batch.pt")
    project.write("train(fsdp2)", RANKS)
    assert "the other ranks did not save their parts" in project.replay(status=2)


@pytest.mark.slow
def test_lightning_under_ddp_does_not_repeat_the_training_step(project, torchrun):
    from recorder.test_frameworks import LIGHTNING

    ending = """
        loud = 6 if os.environ["RANK"] == "1" else None
        fit(loud, plugins=[FP16], devices=2, strategy="ddp", use_distributed_sampler=False)
        assert model.seen == 12
    """
    project.write(ending, LIGHTNING)
    assert "(rank 1): error forward-overflow at step 6" in torchrun("train.py").stderr
    assert project.only_incident().finding.module == "net.2"
    project.replay(status=1)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_the_command_follows_the_ranks_that_lightning_starts(project, monkeypatch, strategy):
    from recorder.test_frameworks import LIGHTNING

    ending = f"""
        Task.on_before_batch_transfer = lambda self, pair, _: (
            pair[0] * (1000 if (self.global_rank, self.seen) == (1, 4) else 1), pair[1]
        )
        if __name__ == "__main__":
            fit(plugins=[FP16], devices=2, strategy="{strategy}", use_distributed_sampler=False)
    """
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    project.write(ending, LIGHTNING)
    done = project.python("-m", "ampcheck", "record", "--out", "box", "train.py", "--plain")
    assert "(rank 1): error forward-overflow at step 4" in done.stderr
    assert "saw no step" not in done.stderr
    assert project.only_incident().finding.module == "net.2"
