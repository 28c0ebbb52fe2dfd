"""FSDP on two real ranks. The slower cases are in tests/stack."""

from sharding import SCRIPT, examine

from ampcheck.run.distances import joint_error


def test_both_kinds_of_shards_join_into_the_same_model(project):
    """FSDP2 cuts every weight by rows, and FSDP1 cuts a flat parameter anywhere."""
    runs = []
    for model in "fsdp2(Network().cuda())", "fsdp1(Network())":
        project.write(f"start(); train({model})", SCRIPT)
        runs.append(project.run(steps=1, world_size=2))
    by_rows, flat = (run.first_gradients for run in runs)
    assert runs[0].sizes == runs[1].sizes and runs[0].sizes["blocks.0.up.weight"] == 16 * 33
    assert joint_error(flat, by_rows, list(runs[0].sizes)) < 1e-3
    # The policies are written for bfloat16, and the mode is fp16.
    assert [(run.dtypes, run.is_for_bf16) for run in runs] == [({"float16"}, True)] * 2


def test_a_script_that_needs_torchrun_is_told_about_world_size(project):
    verdict = examine(project, "start()", checks=["runs"], world_size=1)["runs"]
    assert verdict.outcome == "error"
    assert "needs RANK" in verdict.reason and "world_size" in verdict.reason
