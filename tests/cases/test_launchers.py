"""Commands that start with a launcher."""

import pytest

from ampcheck.cases.locate import locate_script, script_of_id
from ampcheck.errors import InputError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").touch()
    return tmp_path


@pytest.mark.parametrize(
    "command, ranks",
    [
        ("torchrun --standalone --nproc_per_node=2 train.py", 2),
        ("python -u -m torch.distributed.run --nnodes 4 --nproc-per-node 8 -m train", 8),
        ("CUDA_VISIBLE_DEVICES=2,3 /opt/bin/torchrun --nproc-per-node gpu train.py", None),
    ],
)
def test_torchrun_gives_the_ranks_and_survives_in_a_test_id(folder, command, ranks):
    source = locate_script(f"{command} --nnodes 3", folder)
    assert (source.path.name, source.arguments) == ("train.py", ("--nnodes", "3"))
    assert source.is_from_torchrun and source.ranks == ranks
    assert "CUDA_VISIBLE_DEVICES" not in dict(source.variables)
    assert script_of_id(source.path, source.case_name, folder) == source


def test_accelerate_reads_its_configuration_file(folder):
    pytest.importorskip("accelerate")
    (folder / "config.yaml").write_text(
        "{compute_environment: LOCAL_MACHINE, distributed_type: MULTI_GPU, num_processes: 4, "
        "mixed_precision: bf16, num_machines: 1}"
    )
    launch = f"accelerate launch --config_file {folder / 'config.yaml'}"
    source = locate_script(f"{launch} train.py", folder)
    assert (source.ranks, dict(source.variables)["ACCELERATE_MIXED_PRECISION"]) == (4, "bf16")
    source = locate_script(f"{launch} --num-processes 2 --mixed_precision fp16 train.py", folder)
    assert (source.ranks, dict(source.variables)["ACCELERATE_MIXED_PRECISION"]) == (2, "fp16")


def test_variables_before_a_script_are_set_for_it(folder):
    source = locate_script("KERAS_BACKEND=torch python train.py N=3", folder)
    assert (source.variables, source.arguments) == ((("KERAS_BACKEND", "torch"),), ("N=3",))
    assert script_of_id(source.path, "N=3", folder).arguments == ("N=3",)


@pytest.mark.parametrize(
    "command, told",
    [("torchrun --nproc-per-node 2", "torchrun refuses"), ("torchrun --no-python go.sh", "Python")],
)
def test_a_mistake_is_named(folder, command, told):
    with pytest.raises(InputError, match=told):
        locate_script(command, folder)
