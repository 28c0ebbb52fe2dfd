"""Replay says "fixed" only of code that ran in the job's precision and agrees with FP32."""

import pytest

SCORES = "scores = queries @ keys.mT  # scores"
AUTOCAST = 'with torch.autocast("cpu", torch.float16):'


def test_a_sanity_call_outside_autocast_does_not_set_the_precision(project):
    project.write("model(batch())\ntrain(loud=[3])").run()
    project.edit("scores / 4", "scores * 0.25")
    assert "It happens again" in project.replay(status=1)
    project.edit('"cpu", torch.float16', '"cpu", torch.bfloat16')
    assert "It is fixed" in project.replay(status=0)


def test_a_warm_up_in_fp32_does_not_set_the_precision(project):
    project.write("train(loud=[3])")
    project.edit("torch.float16):", "torch.float16, enabled=step >= 2):")
    project.run()
    project.edit("scores / 4", "scores * 0.25")
    assert "It happens again" in project.replay(status=1)


@pytest.mark.slow
def test_a_loss_that_the_script_first_computes_in_fp32_is_not_called_fixed(project):
    project.write("""
        def compute_loss(x, step):
            return (model(batch()) * x[..., :8].to(torch.get_autocast_dtype("cpu"))).square().mean()

        train(loud=[3])
    """)
    project.edit("torch.float16):", "torch.float16, enabled=step >= 2):")
    project.run()
    project.edit("scores / 4", "scores * 0.25")
    assert "under another autocast" in project.replay(status=2)


@pytest.mark.slow
def test_turning_autocast_off_is_a_fix(project):
    project.write("train(loud=[3])").run()
    project.edit(AUTOCAST, "if True:")
    project.replay(status=0)


@pytest.mark.parametrize(
    "mask",
    [
        f"{SCORES}\n        if not scores.isfinite().all(): return torch.zeros_like(x)",
        pytest.param("scores = (queries @ keys.mT).nan_to_num()", marks=pytest.mark.slow),
    ],
)
def test_masking_an_overflow_is_no_fix(project, mask):
    project.write("train(loud=[3])").run()
    project.edit(SCORES, mask)
    told = project.replay(status=1)
    assert told.startswith("Not fixed") and "differs from FP32's" in told


@pytest.mark.slow
def test_masking_a_loss_that_fp32_has_too_is_no_fix(project):
    project.write("""
        def compute_loss(x, step):
            return (model(x).float() * (x.abs().max() < 100)).square().log().mean()  # loss

        model[2] = nn.Identity()
        train(loud=[3])
    """).run()
    project.edit(".mean()  # loss", ".mean().nan_to_num(0, 0, 0)")
    assert "Not fixed" in project.replay(status=1)


def test_a_faulty_module_that_no_longer_runs_is_not_called_fixed(project):
    project.write("train(loud=[3])").run()
    project.edit("\ntrain(", "\nmodel.forward = lambda x: model[3](model[0](x))\ntrain(")
    assert "the faulty module `2` no longer runs" in project.replay(status=2)


@pytest.mark.parametrize("faulty", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_fault_in_backward_with_accumulation_is_replayed_until_it_is_mended(project, faulty):
    project.write(f"""
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with recording():
            for step in range(4):
                optimizer.zero_grad()
                for part in range(2):
                    mask = torch.full([4, 1, 1], float((step, part) != (2, {faulty})))
                    with torch.autocast("cpu", torch.bfloat16):
                        squares = model(batch()).float().square() * mask
                    (squares + 1e-6 * MENDED).sqrt().mean().backward()
                optimizer.step()
    """).run()
    assert "sqrt in backward" in project.replay(status=1)
    project.mend()
    assert "It is fixed" in project.replay(status=0)
