"""What the recorder calls an incident, and what it says of it."""

import re

import pytest
import torch
from recording import PARTS

import ampcheck
from ampcheck.hooks.private import torch_release
from ampcheck.recorder import recorder
from ampcheck.recorder.folder import read_folder

SEES_COMPILED_RESULTS = pytest.mark.skipif(
    torch_release() == (2, 9), reason="Dynamo's wrapper keeps no variable with the call's result"
)
BF16_LOOP = (
    PARTS
    + """
model = network()
optimizer = torch.optim.AdamW(model.parameters())


def compute_loss(x, step):
    labels = x[..., :8].argmax(-1).flatten()
    if step == 5:
        labels.fill_(-100)
    logits = model(x).flatten(0, 1)
    if MENDED:
        return F.cross_entropy(logits, labels, reduction="sum") / (labels >= 0).sum().clamp(min=1)
    return F.cross_entropy(logits, labels)  # loss


def losses():
    for step in range(9):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = compute_loss(batch(), step)
        yield loss

"""
)
ROOT_OF_ZERO = """
def compute_loss(x, step):
    mask = torch.full([4], float(step < 7))
    output = model(x).float()
    spread = ((output.square().sum((1, 2)) * mask) + 1e-6 * MENDED).sqrt()  # root
    return F.mse_loss(output, x[..., :8]) + 0.01 * spread.mean()

train(steps=40)
"""


def place(incident):
    return incident.finding.code, incident.step, incident.finding.line, incident.finding.module


def test_an_overflow_inside_a_module_is_told_once_with_its_op_line_and_step(project):
    project.write("train(loud=[3, 4, 8])").run()
    assert place(project.only_incident()) == ("forward-overflow", 3, project.line("scores"), "2")
    assert project.told.count("forward-overflow") == 1
    assert re.search(r"matmul gave inf in float16. FP32 would have held its [\d,]+", project.told)


@pytest.mark.parametrize(
    "change",
    [
        "",
        "model = torch.compile(model, backend='aot_eager', fullgraph=True)",
        pytest.param("model = torch.compile(model, fullgraph=True)", marks=pytest.mark.slow),
        pytest.param("model.compile(backend='eager')", marks=SEES_COMPILED_RESULTS),
        "model[2] = torch.compile(model[2], backend='aot_eager')",
        pytest.param(
            "compute_loss = torch.compile(compute_loss, backend='eager')",
            marks=SEES_COMPILED_RESULTS,
        ),
        "model[2].forward = partial(checkpoint, model[2].forward, use_reentrant=False)",
        "model[2].forward = partial(checkpoint, model[2].forward, use_reentrant=True)",
    ],
)
def test_accumulation_compiling_and_checkpointing_change_nothing(project, change):
    project.write(f"""
        from functools import partial
        from torch._dynamo.utils import counters
        from torch.utils.checkpoint import checkpoint

        torch.compiler.reset()
        counters.clear()
        scaler = torch.amp.GradScaler("cpu", 2.0**23)  # So that the first updates are skipped.
        {change}
        train(steps=10, loud=[8], micro_batches=3)
        print(dict(counters["stats"]), dict(counters["graph_break"]), scaler.get_scale())
    """)
    project.run_both_ways()
    incident = project.only_incident()
    assert place(incident) == ("forward-overflow", 8, project.line("scores"), "2")
    assert incident.scope, incident.obstacle
    assert ("unique_graphs" in project.printed) == ("compile" in change)
    rows = read_folder(project.box)[0].rows
    assert rows[0].skipped and ("matmul in 2" in rows[0].ranges) == ("compile" not in change)


def test_a_step_that_is_compiled_whole_is_told_but_never_repeated(project):
    project.write("""
        torch.compiler.reset()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)

        @torch.compile(backend="eager")
        def step(x):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = compute_loss(x, 0)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        with recording():
            for number in range(5):
                step(batch(number == 3))
    """).run_both_ways()
    assert place(project.only_incident())[:2] == ("not-finite", 3)
    assert "calls backward inside a module or a compiled function" in project.told


def test_a_loss_outside_the_model_is_blamed_and_its_batch_is_saved(project):
    ending = "with recording():\n for loss in losses(): loss.backward(); optimizer.step()"
    project.write(ending, BF16_LOOP).run_both_ways()
    assert place(project.only_incident()) == ("not-finite", 5, project.line("loss"), None)
    assert "FP32 gives the same" in project.told
    saved = torch.load(project.file("batch.pt"), weights_only=True)
    assert [tuple(each.shape) for each in saved["tensors"]] == [(4, 8, 16), (32,)]
    assert (saved["tensors"][1] == -100).all() and "cpu" in saved["generators"]


@pytest.mark.slow
def test_a_fault_in_the_loss_is_replayed_on_the_saved_labels_until_it_is_mended(project):
    ending = "with recording():\n for loss in losses(): loss.backward(); optimizer.step()"
    project.write(ending, BF16_LOOP).run()
    assert f"train.py:{project.line('loss')}" in project.replay(status=1)
    project.mend()
    assert "It is fixed" in project.replay(status=0)


@pytest.mark.parametrize(
    "guard", ["if not loss.isfinite(): continue", "if loss.item() != loss.item(): break"]
)
def test_a_guard_does_not_hide_a_loss(project, guard):
    ending = f"with recording():\n for loss in losses():\n  {guard}\n  loss.backward()\n"
    project.write(f"{ending}  optimizer.step()", BF16_LOOP).run_both_ways()
    assert place(project.only_incident()) == ("not-finite", 5, project.line("loss"), None)


def test_a_gradient_that_no_scale_cures_is_an_incident_once_the_scale_has_collapsed(project):
    project.write(ROOT_OF_ZERO).run_both_ways()
    assert place(project.only_incident()) == ("not-finite", 26, project.line("root"), None)
    assert "sqrt in backward" in project.told and "No lower loss scale cures" in project.told


@pytest.mark.slow
def test_a_fault_in_backward_is_replayed_until_it_is_mended(project):
    project.write(ROOT_OF_ZERO).run()
    assert "sqrt in backward" in project.replay(status=1)
    project.mend()
    project.replay(status=0)


def test_a_zero_that_only_float16_makes_is_blamed_on_the_op_that_flushed_it(project):
    project.write("""
        class Normalise(nn.Module):
            def forward(self, x):
                length = (x * x).sum(-1, keepdim=True).sqrt()  # flush
                return x / length

        model = nn.Sequential(nn.Linear(16, 8, bias=False), Normalise())

        def compute_loss(x, step):
            return F.mse_loss(model(x * (2e-4 if step == 4 else 1)).float(), x[..., :8])

        train()
    """).run()
    assert place(project.only_incident()) == ("flushed-to-zero", 4, project.line("flush"), "1")


FROZEN = """
    encoder, model = network(), nn.Linear(8, 8)

    def compute_loss(x, step):
        with torch.no_grad():
            if step == 2:  # An evaluation, whose NaN is no incident.
                for _ in range(3):
                    model(encoder(batch(is_loud=True)))
            features = encoder(x)
        torch.clear_autocast_cache()  # torch 2.9 would reuse the casts that have no gradient.
        return F.mse_loss(model(features).float(), x[..., :8])

    train(loud=[5])
"""


def test_an_overflow_in_a_frozen_model_is_found_and_an_evaluations_is_passed_over(project):
    project.write(FROZEN).run_both_ways()
    wanted = "forward-overflow", 5, project.line("scores"), "Sequential.2"
    assert place(project.only_incident()) == wanted


@pytest.mark.slow
def test_a_frozen_models_incident_is_replayed(project):
    project.write(FROZEN).run()
    assert 'keep_fp32(model, "2")' in project.replay(status=1)
    project.mend()
    project.replay(status=0)


def test_routine_skips_are_no_incident_and_none_is_repeated(project):
    names = project.write("""
        scaler = torch.amp.GradScaler("cpu", 2.0**24, growth_interval=2)
        calls = []
        model.register_forward_hook(lambda *_: calls.append(1))
        train(steps=100)
    """).run()
    assert (project.told, project.incidents) == ("", [])
    assert len(names["calls"]) == 100
    skips = int(re.search(r"no incident in 100 .* which (\d+)", project.replay(status=0))[1])
    assert skips > 30


def test_a_gradient_penalty_that_overflows_at_a_high_scale_is_routine(project):
    project.write("""
        scaler = torch.amp.GradScaler("cpu", 2.0**26)

        def compute_loss(x, step):
            loss = F.mse_loss(model(x.requires_grad_()).float(), x.detach()[..., :8])
            (gradient,) = torch.autograd.grad(scaler.scale(loss), x, create_graph=True)
            return loss + (gradient / scaler.get_scale()).square().sum()

        train(steps=14)
    """).run_both_ways()
    assert project.told == "" and read_folder(project.box)[0].rows[0].skipped
    assert "no incident" in project.replay(status=0)


def test_a_scale_that_collapses_with_no_op_at_fault_is_an_incident(project):
    project.write("""
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        scaler = torch.amp.GradScaler("cpu", 2.0**24)
        with recording():
            for step in range(50):  # The gradients are never cleared.
                with torch.autocast("cpu", torch.float16):
                    loss = compute_loss(batch(), step)
                scaler.scale(loss).backward()
                scaler.step(optimizer)  # update
                scaler.update()
    """).run()
    assert place(project.only_incident()) == ("scale-collapse", 35, project.line("update"), None)
    assert "cannot be replayed" in project.replay(status=2)


def test_a_weight_that_its_update_spoils_is_named(project):
    project.write("""
        model = network().half()
        optimizer = torch.optim.Adam(model.parameters())
        with recording():
            for step in range(5):
                optimizer.zero_grad()
                model(batch().half()).float().square().mean().backward()
                optimizer.step()  # update
    """).run()
    assert place(project.only_incident()) == ("epsilon-vanishes", 1, project.line("update"), None)
    assert "the weight 0.weight is not finite" in project.told


def test_growth_is_warned_of_once_with_the_steps_that_are_left(project):
    project.write("""
        def compute_loss(x, step):
            return F.mse_loss(model(x * 1.02**step).float() / 1.02**step, x[..., :8])

        model[3].weight.data /= 1000
        train(steps=260)
    """)
    project.edit("AdamW(model.parameters())", "SGD(model.parameters(), 0.0)")
    project.run()
    ((step, left),) = re.findall(
        r"low-headroom at step (\d+).*?about (\d+) steps", project.told, re.S
    )
    assert int(step) + int(left) == pytest.approx(project.only_incident().step, abs=30)
    assert int(left) > 50


def test_on_incident_raise_stops_the_job_before_the_weights_change(project):
    project.write("""
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        try:
            train(loud=[2], on_incident="raise")
        except ampcheck.IncidentError as error:
            finding = error.finding
    """)
    names = project.run()
    assert names["finding"].line == project.line("scores") and project.only_incident().scope
    assert all(each.isfinite().all() for each in names["model"].parameters())


def test_batches_beyond_the_limit_are_let_go_and_the_incident_says_so(project, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_HELD_BYTES", 3000)
    project.write("train(loud=[2], micro_batches=4)").run()
    assert place(project.only_incident())[:2] == ("not-finite", 2)
    assert "cannot be replayed, because the step's batches take more than" in project.told


@pytest.mark.parametrize("arguments", [(None,), ("",), ("box", "stop")])
def test_bad_arguments_are_refused(project, arguments):
    with pytest.raises(ampcheck.InputError, match=r"folder|on_incident"):
        ampcheck.record(*arguments)
    assert not project.box.exists()


def test_one_nan_in_a_large_gradient_is_seen_before_it_reaches_the_weights(project):
    project.write("""
        model = nn.Linear(512, 512)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with recording():
            for step in range(4):
                optimizer.zero_grad()
                model(torch.randn(2, 512)).sum().backward()
                model.weight.grad[300, 401] = torch.nan if step == 2 else 0
                optimizer.step()
    """).run()
    assert place(project.only_incident())[:2] == ("not-finite", 2)


def test_updates_with_no_backward_pass_as_under_cuda_graphs_are_called_blind(project):
    project.write("""
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with recording():
            compute_loss(batch(), 0).backward()
            for step in range(8):
                optimizer.step()
    """).run()
    assert project.told.count("the recorder is blind") == 1
    told = project.replay(status=2)
    assert "was blind from step" in told and "no incident" not in told


def test_a_gpus_late_error_reaches_the_job(project, monkeypatch):
    def fail(values):
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(recorder, "read_all", fail)
    with pytest.raises(RuntimeError, match="device-side assert"):
        project.write("train(steps=2)").run()


def test_an_overflowing_gradient_is_not_told_to_cast_the_ops_input(project):
    project.write("""
        model = nn.Linear(16, 16)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with recording():
            with torch.autocast("cpu", torch.float16):
                loss = (model(batch()) * 3000).float().sum() * 1000  # product
            loss.backward()
            optimizer.step()
    """).run()
    assert place(project.only_incident())[:3] == ("backward-overflow", 0, project.line("product"))
    assert "the layers that make its inputs" in project.told and ".float() on" not in project.told
