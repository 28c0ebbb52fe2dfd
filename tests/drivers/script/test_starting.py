"""The ways in which people start their training: commands, launchers, and processes of its own."""

import os
import sys
import textwrap

import pytest
from checking import assert_quiet, by_check
from scripting import DATA

import ampcheck
from ampcheck.cases.locate import locate_script
from ampcheck.errors import InputError

RANK = f"""{DATA}

def train(rank, world_size):
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", rank=rank, world_size=world_size)
    assert torch.distributed.get_world_size() == 2
    model = nn.parallel.DistributedDataParallel(nn.Linear(16, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, labels in loader:
        with torch.autocast("cuda"):
            logits = model(inputs.cuda()) * (1e6 if rank else 1)  # fault
        F.cross_entropy(logits, labels.cuda()).backward()
        optimizer.step()

"""


def marked_line(path):
    return next(n for n, line in enumerate(path.read_text().splitlines(), 1) if "# fault" in line)


def assert_found_on_the_second_rank(command, path):
    options = {"profiles": "a100", "modes": "fp16", "checks": ["runs"], "steps": 3}
    verdict = by_check(ampcheck.check(script=command, **options))["runs"]
    assert verdict.outcome == "failed", verdict.reason
    cause = verdict.findings[0]
    assert (cause.code, cause.file, cause.line) == (
        "forward-overflow",
        str(path),
        marked_line(path),
    )


@pytest.mark.parametrize(
    "launcher, ranks, option",
    [
        ("python -m torch.distributed.launch --nproc_per_node 4", 4, "--local-rank"),
        ("python3 -m torch.distributed.launch --use_env", 1, None),
        ("accelerate launch --multi_gpu", None, None),
        ("accelerate launch --use_fsdp --num_processes 1", 1, None),
        ("accelerate launch --use_deepspeed --zero_stage 2 --num_processes 4", 4, None),
        ("accelerate launch --config_file cluster.yaml", 8, None),
    ],
)
def test_a_launcher_starts_ranks(tmp_path, monkeypatch, launcher, ranks, option):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    (tmp_path / "cluster.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\nnum_processes: 16\n"
        "num_machines: 2\nmixed_precision: bf16\nuse_cpu: false\ndeepspeed_config: {zero_stage: 3}"
    )
    source = locate_script(f"{launcher} train.py --lr 1", tmp_path)
    assert (source.ranks, source.rank_option, source.arguments) == (ranks, option, ("--lr", "1"))
    assert source.is_from_torchrun
    stage = dict(source.variables).get("ACCELERATE_DEEPSPEED_ZERO_STAGE")
    assert stage == ("2" if "deepspeed" in launcher else "3" if "yaml" in launcher else None)


@pytest.mark.skipif(sys.platform == "win32", reason="Its commands are executables.")
def test_an_installed_command_that_starts_torchrun(tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "trainer"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "rank.py").write_text(RANK + 'train(int(os.environ["LOCAL_RANK"]), 2)')
    start = """
    import os, subprocess, sys

    def main():
        assert sys.argv[1:] == ["fit"] and "RANK" not in os.environ
        script = os.path.join(os.path.dirname(__file__), "rank.py")
        subprocess.run(["torchrun", "--nproc-per-node=2", script], check=True)
    """
    (package / "cli.py").write_text(textwrap.dedent(start))
    stub = tmp_path / "my-train"
    stub.write_text(
        f"#!{sys.executable}\nimport sys\nfrom trainer.cli import main\nsys.exit(main())"
    )
    stub.chmod(0o755)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert_found_on_the_second_rank("my-train fit", package / "rank.py")
    with pytest.raises(InputError, match="Cannot find the script 'ls'"):
        locate_script("ls", tmp_path)


def test_mp_spawn(project):
    project.write("torch.multiprocessing.spawn(train, (2,), nprocs=2)", RANK)
    assert_found_on_the_second_rank("train.py", project.source.path)


def test_the_old_launcher_passes_the_local_rank(project):
    project.write("train(int(sys.argv[1].removeprefix('--local-rank=')), 2)", RANK)
    command = "python -m torch.distributed.launch --nproc_per_node 2 train.py"
    assert_found_on_the_second_rank(command, project.source.path)


def test_reductions_that_nccl_has_and_gloo_lacks(project):
    project.write(
        """
        from torch.distributed.fsdp import fully_shard

        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl")
        model = fully_shard(nn.Linear(16, 4).cuda())
        model.set_gradient_divide_factor(8.0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for inputs, _ in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                model(inputs.cuda()).sum().backward()
            assert (model.bias.grad.to_local() == 2 * len(inputs) / 8).all()
            part, whole = torch.zeros(1).cuda(), torch.ones(2).cuda()
            torch.distributed.reduce_scatter_tensor(part, whole, async_op=True).get_future().wait()
            assert part == 2
            optimizer.step()
        """,
        DATA,
    )
    assert project.verdict(mode="bf16", world_size=2, steps=3).outcome == "passed"


GRAPHED = """
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    inputs, labels = (each.cuda() for each in next(iter(loader)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = F.cross_entropy(model(inputs) + {} - {}, labels)
        loss.backward()
    for batch in [*loader] * 5:
        inputs.copy_(batch[0]), labels.copy_(batch[1])
        graph.replay()
        optimizer.step()
"""


def test_replays_of_a_cuda_graph_are_steps(project):
    checks = ["runs", "parity", "gradients"]
    project.write(GRAPHED.format(0, 0), DATA)
    verdicts = project.examine(checks, "bf16")
    assert_quiet(verdicts)
    assert len(set(verdicts["parity"].series["loss"])) == 6
    project.write(GRAPHED.format(3000, 3000), DATA)
    assert "failed" in {each.outcome for each in project.examine(checks, "bf16").values()}


@pytest.mark.slow
def test_torchrun_called_as_a_function(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rank.py").write_text(RANK + 'train(int(os.environ["RANK"]), 2)')
    start = "from torch.distributed.run import main\nmain(['--nproc-per-node=2', 'rank.py'])"
    (tmp_path / "start.py").write_text(start)
    assert_found_on_the_second_rank("start.py", tmp_path / "rank.py")
