"""Errors, warnings, settings and the sharing of runs."""

import random
from unittest import mock

import numpy
import pytest
import torch
from checking import (
    NUMERIC,
    assert_fault,
    assert_quiet,
    examine,
    write_model,
)

import ampcheck
from ampcheck.drivers.loop import Loop


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ("make_data = lambda: []", "gave no batches"),
        ("make_data = lambda: None", "not an iterable of batches"),
        ("make_model = lambda: None", "not an nn.Module"),
        ("make_optimizer = lambda model: None", "not an optimizer"),
        ("compute_loss = lambda model, batch: model(batch[0])", "shape (32, 4)"),
        ("del compute_loss", "Define compute_loss"),
        ("train_step = lambda *arguments: None", "train_step must give the loss"),
        ("train_step = lambda model, batch, *rest: forward(model, batch)", "nothing trained"),
        ("compute_loss = lambda model, batch: model(batch[0].T).sum()", "fails in plain FP32 too"),
        ("compute_loss = lambda model, batch: model(batch[0]).log().sum()", "In plain FP32 too"),
        ("compute_loss = lambda m, b: (m(b[0]) * 0).sqrt().sum()", "In plain FP32 too"),
        ("make_model = lambda: torch.empty(2**50)", "ran out of memory"),
        (
            "compute_loss = lambda *_: torch.cuda.cudart().cudaMalloc",
            "cannot simulate a call to the CUDA driver",
        ),
        (
            "compute_loss = lambda m, b: m(torch.nested.as_nested_tensor([b[0]]))",
            "cannot simulate nested tensors",
        ),
        (
            "def compute_loss(m, b):\n"
            "    x = m(b[0])\n"
            "    return torch.ops.higher_order.cond(x.sum() > 0, torch.sum, torch.mean, (x,))",
            "cannot simulate",
        ),
    ],
)
def test_a_broken_module_is_an_error_and_no_amp_fault(changes, told, tmp_path):
    verdicts = examine(write_model(tmp_path, changes))
    assert [verdict.outcome for verdict in verdicts.values()] == ["error"] + ["skipped"] * 3
    assert told in verdicts["runs"].reason


STEP_THEN = """
    def make_optimizer(model):
        optimizer = torch.optim.Adam(model.parameters())
        average = torch.optim.swa_utils.AveragedModel(model)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), average

    def train_step(model, batch, optimizer, scaler):
        optimizer, scheduler, average = optimizer
        before = scaler.get_scale()
        loss = finish(forward(model, batch), optimizer, scaler)
        if not FIXED or scaler.get_scale() >= before:
            scheduler.step()
            with torch.no_grad():
                for mean, weight in zip(average.parameters(), model.parameters()):
                    mean.lerp_(weight, 0.1)
        return loss
"""


def test_a_scheduler_or_an_average_that_advances_on_a_skip_is_a_warning(tmp_path):
    path = write_model(tmp_path, STEP_THEN)
    verdict = examine(path, checks=["scaler"])["scaler"]
    lines = path.read_text().splitlines()
    assert verdict.outcome == "passed"
    assert [(f.code, f.severity, lines[f.line - 1].strip()) for f in verdict.findings] == [
        ("scheduler-on-skip", "warning", "scheduler.step()"),
        ("ema-on-skip", "warning", "mean.lerp_(weight, 0.1)"),
    ]
    assert not examine(write_model(tmp_path, STEP_THEN, True), checks=["scaler"])["scaler"].findings


def test_a_failing_schedule_is_shrunk_to_one_overflow(tmp_path):
    step = """
        def train_step(model, batch, optimizer, scaler):
            optimizer.zero_grad()
            scaler.scale(loss := forward(model, batch)).backward()
            model[2].weight.grad.nan_to_num_(0.0, torch.inf, -torch.inf)
            model[2].bias.grad.nan_to_num_(0.0, torch.inf, -torch.inf)
            scaler.step(optimizer)
            scaler.update()
            return loss
    """
    reason = examine(write_model(tmp_path, step), checks=["scaler"])["scaler"].reason
    assert "injected: nan in the gradient of 2." in reason
    assert ";" not in reason


def test_warm_up_skips_are_counted_and_kept_out_of_the_comparison(tmp_path):
    verdicts = examine(
        write_model(tmp_path, "make_scaler = lambda: torch.amp.GradScaler(init_scale=2.0**40)")
    )
    assert_quiet(verdicts)
    assert verdicts["scaler"].metrics["warm_up_skips"] > 12
    assert verdicts["scaler"].metrics["skipped_steps"] == 0


def test_the_scale_that_underflow_asks_for_is_the_smallest_that_avoids_it(tmp_path):
    def underflows_at(scale):
        changes = f"""
            make_scaler = lambda: torch.amp.GradScaler(init_scale={scale})
            compute_loss = lambda model, batch: 1e-6 * F.cross_entropy(model(batch[0]), batch[1])
        """
        return examine(write_model(tmp_path, changes), checks=["gradients"])["gradients"].findings

    cause = underflows_at(1.0)[0]
    needed = float(cause.fix.partition("init_scale=")[2].rstrip(")."))
    name = cause.message.partition("gradient of ")[2].split()[0]
    told = [
        [f"of {name} underflows" in f.message for f in underflows_at(s)]
        for s in (needed / 2, needed)
    ]
    assert (cause.code, *map(any, told)) == ("gradient-underflow", True, False)


@pytest.mark.parametrize(
    ("kept", "codes"),
    [("(300 * z).T @ (300 * z)", ["low-headroom"]), ("z + z.new_full((), torch.inf)", [])],
)
def test_an_overflow_that_is_only_kept_for_later_is_warned_of(tmp_path, kept, codes):
    keeping = f"""
    def compute_loss(model, batch):
        logits = model(batch[0])
        z = logits.detach()
        model.kept = {kept}
        return F.cross_entropy(logits, batch[1])
    """
    verdict = examine(write_model(tmp_path, keeping), checks=["runs"])["runs"]
    assert (verdict.outcome, [finding.code for finding in verdict.findings]) == ("passed", codes)


def test_headroom_warns_of_the_op_that_is_close_to_the_limit(tmp_path):
    path = write_model(
        tmp_path, "compute_loss = lambda m, b: F.cross_entropy(m(b[0]) * 5e4 / 5e4, b[1])"
    )
    verdict = examine(path, checks=["runs"])["runs"]
    assert (verdict.outcome, verdict.findings[0].code) == ("passed", "low-headroom")
    assert (verdict.findings[0].op, 1 < verdict.metrics["headroom"] < 4) == ("mul", True)


@pytest.mark.parametrize(
    ("factors", "told"),
    [
        ([2000 * 2 ** (step / 10) for step in range(13)], ["about 38 steps"]),
        ([2000, 0, 2400, 0, 1900, 0, 2100, 0, 2500, 0, 2000, 0, 4600], []),
    ],
    ids=["doubling every ten steps", "noise with a last spike"],
)
def test_headroom_projects_steady_growth_only(factors, told, tmp_path):
    changes = f"""
        def make_data():
            return [(torch.randn(32, 16), torch.randint(4, (32,)), f) for f in {factors}]

        def compute_loss(model, batch):
            logits = model(batch[0])
            torch.ones_like(logits) * batch[2]
            return F.cross_entropy(logits, batch[1])
    """
    found = examine(write_model(tmp_path, changes), checks=["runs"], steps=13)["runs"].findings
    assert [f.message.partition("overflows in ")[2].partition(" (")[0] for f in found] == told


def test_input_range_finds_an_input_that_breaks_only_amp(tmp_path):
    path = write_model(tmp_path)
    assert examine(path, checks=["runs"], input_range=(-10, 10))["runs"].outcome == "passed"
    verdict = examine(path, checks=["runs"], input_range=(0, 1e6))["runs"]
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "forward-overflow")
    assert "inside input_range" in verdict.reason


def test_tolerances_replace_the_calibrated_limits(tmp_path):
    verdicts = examine(write_model(tmp_path), "bf16", loss_tolerance=1e-7, gradient_tolerance=1e-5)
    assert "0.00001% is allowed" in verdicts["parity"].reason
    assert "0.001% is allowed" in verdicts["gradients"].reason


def test_an_accepted_finding_passes_but_hides_no_other(tmp_path):
    step = """
        def train_step(model, batch, optimizer, scaler):
            optimizer.zero_grad()
            scaler.scale(loss := forward(model, batch)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update(None if FIXED else 1024.0)
            return loss
    """
    settings = {"checks": ["scaler"], "ignore": {"scaled-gradients-changed": "Meant so."}}
    assert (
        examine(write_model(tmp_path, step), **settings)["scaler"].findings[0].code == "no-backoff"
    )
    verdict = examine(write_model(tmp_path, step, fixed=True), **settings)["scaler"]
    assert (verdict.outcome, verdict.findings[0].severity) == ("passed", "info")


def test_a_compiled_model_is_said_to_run_eagerly(tmp_path):
    verdicts = examine(
        write_model(
            tmp_path, "make_model = lambda: torch.compile(nn.Linear(16, 4), fullgraph=True)"
        )
    )
    assert_quiet(verdicts)
    assert [finding.code for finding in verdicts["runs"].findings] == ["ran-eagerly"]


def runs_made(path, profiles):
    with mock.patch.object(Loop, "run", autospec=True, side_effect=Loop.run) as run:
        report = ampcheck.check(path, profiles=profiles, modes="fp16", checks=NUMERIC, steps=12)
    assert {result.outcome for result in report.results} == {"passed"}
    return run.call_count


def test_profiles_share_their_runs_unless_the_model_tells_them_apart(tmp_path):
    alone = runs_made(write_model(tmp_path), ["t4"])
    assert runs_made(write_model(tmp_path), ["t4", "a100", "k80"]) == alone
    curious = write_model(tmp_path, "torch.cuda.get_device_capability()")
    assert runs_made(curious, ["t4", "gtx1660", "a100"]) == 2 * alone


def test_a_run_leaves_torch_the_random_state_and_the_files_unchanged(tmp_path, monkeypatch):
    def state():
        switches = torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32
        switches += torch.get_float32_matmul_precision(), torch.get_num_threads()
        generators = (
            torch.get_rng_state().tolist(),
            random.getstate(),
            numpy.random.get_state()[1].tolist(),
        )
        classes = [dict(vars(kind)) for kind in (torch.autocast, torch.amp.GradScaler)]
        return switches, generators, classes, sorted(tmp_path.rglob("*"))

    meddling = """
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
        torch.set_num_threads(3)
    """
    path = write_model(tmp_path, meddling)
    monkeypatch.chdir(tmp_path)
    before = state()
    assert_quiet(examine(path))
    assert state() == before


def test_another_choice_among_near_ties_is_only_a_warning_for_the_gradients(tmp_path):
    sampling = """
        def compute_loss(model, batch):
            logits = model(batch[0])
            chosen = (logits[:, 0] / 100 + (torch.arange(32) % 2).to(logits)).topk(8).indices
            return F.cross_entropy(logits[chosen], batch[1][chosen])
    """
    verdict = examine(write_model(tmp_path, sampling), "bf16", checks=["gradients"])["gradients"]
    assert verdict.outcome == "passed"
    assert [(f.code, f.severity, f.op) for f in verdict.findings] == [
        ("near-ties", "warning", "topk")
    ]


def test_weights_that_no_seed_controls_are_an_error_and_no_alarm(tmp_path):
    unseeded = """
        def make_model():
            torch.seed()
            return nn.Linear(16, 4)
    """
    verdict = examine(write_model(tmp_path, unseeded), checks=["parity"])["parity"]
    assert (verdict.outcome, "different weights in each run" in verdict.reason) == ("error", True)


def test_an_optimizer_over_other_parameters_is_an_error(tmp_path):
    stranger = "make_optimizer = lambda model: torch.optim.SGD(make_model().parameters())"
    verdict = examine(write_model(tmp_path, stranger), "bf16", checks=["runs"])["runs"]
    assert (verdict.outcome, "got a gradient" in verdict.reason) == ("error", True)


def test_skips_that_no_scale_prevents_are_a_collapse(tmp_path):
    changes = """
        def make_data():
            return [(torch.randn(32, 16), 1e-4 if n % 2 else 1.0) for n in range(12)]

        def compute_loss(model, batch):
            small = model(batch[0]) * batch[1]
            return (small * small + 1e-12).sqrt().mean()
    """
    verdict = examine(write_model(tmp_path, changes), checks=["scaler"])["scaler"]
    assert verdict.outcome == "failed" and "The scale collapses" in verdict.reason


def test_a_ranking_that_rounding_wipes_out_is_a_fault(tmp_path):
    sampling = """
        def compute_loss(model, batch):
            logits = model(batch[0])
            scores = logits[:, 0].float() if FIXED else logits[:, 0]
            chosen = (scores / 100).sigmoid().topk(8).indices  # fault
            return F.cross_entropy(logits[chosen], batch[1][chosen])
    """
    assert_fault(tmp_path, sampling, "gradients", "precision-loss", "bf16")


def test_a_model_that_insists_on_16_bits_while_it_is_built_still_gets_a_reference(tmp_path):
    insisting = """
    plain = make_model
    def make_model():
        model = plain().bfloat16()
        assert model[0].weight.dtype == torch.bfloat16
        return model

    def compute_outputs(model, batch):
        return model(batch[0])
    """
    verdict = examine(write_model(tmp_path, insisting), "bf16", checks=["outputs"])["outputs"]
    assert verdict.outcome == "passed", verdict.reason
    assert verdict.metrics["output_error"] > 0


def test_a_reference_that_only_the_widening_breaks_is_not_blamed_on_the_code(tmp_path):
    insisting = """
    def compute_loss(model, batch):
        x = batch[0].half()
        assert x.itemsize == 2
        return F.cross_entropy(model(x), batch[1])
    """
    verdict = examine(write_model(tmp_path, insisting), checks=["parity"])["parity"]
    assert verdict.outcome == "error"
    assert verdict.reason.startswith("ampcheck could not make its FP32 reference")
