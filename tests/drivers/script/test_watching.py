"""What ampcheck finds by watching a script, and the verdicts that follow."""

import pytest
import torch
from checking import assert_quiet, examine, write_model
from scripting import DATA, LOOP

import ampcheck
from ampcheck.cases.settings import make_settings
from ampcheck.drivers.script.executor import Script
from ampcheck.findings import CHECKS
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import find_mode
from ampcheck.performance.footprint import MemoryGauge
from ampcheck.run.record import SiteKind

AS_A_MODULE = """
def make_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))

def train_step(model, batch, optimizer, scaler):
    optimizer.zero_grad()
    loss = forward(model, batch)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss
"""


def test_a_script_and_a_module_get_the_same_outcomes(project, tmp_path):
    project.write("train(3)")
    script = project.examine(CHECKS, batch_size=4096)
    sizes = {"steps": 6, "batch_size": 4096, "total_steps": 20}
    module = examine(write_model(tmp_path, AS_A_MODULE), checks=CHECKS, **sizes)
    assert [v.outcome for v in script.values()] == [v.outcome for v in module.values()]
    assert script["scaler"].outcome == "passed"
    for check, metric in ("memory", "peak_mib"), ("speed", "step_ms"), ("tensor_cores", "gflop"):
        assert script[check].metrics[metric] == pytest.approx(module[check].metrics[metric], 0.1)


def test_a_fault_is_found_at_its_line(project):
    project.write("""
        def step(batch):
            optimizer.zero_grad()
            scaler.scale(forward(batch)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # fault
            scaler.step(optimizer)
            scaler.update()

        train()
    """)
    cause = project.verdict("scaler").findings[0]
    assert (cause.code, cause.line) == ("scaled-gradients-changed", project.marked_line())


def test_a_step_is_one_update_however_many_batches_it_takes(project):
    project.write("""
        model = torch.compile(nn.DataParallel(model))
        for number, batch in enumerate(loader, 1):
            scaler.scale(forward(batch)).backward()
            with torch.inference_mode():
                forward(batch)
            if number % 2 == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    """)
    run = project.run(steps=30)
    assert [update.step for update in run.updates] == [0, 1, 2, 3]
    assert all(2 < loss < 4 for loss in run.losses), "two losses near log(4)"
    assert list(run.sizes) == ["0.weight", "0.bias", "3.weight", "3.bias"]
    assert run.sites[SiteKind.MODEL_MADE].line == LOOP[: LOOP.index("model =")].count("\n") + 1


def test_lazy_layers_get_their_weights_before_the_first_step(project):
    project.write("train()", start=LOOP.replace("Linear(16, 32)", "LazyLinear(32)"))
    run = project.run()
    assert run.sizes["0.weight"] == 16 * 32 and "0.weight" in run.updates[0].parameters


def test_two_networks_are_one_model_and_their_updates_one_step(project):
    gan = """
        import copy
        maker, critic = nn.Linear(4, 16).cuda(), nn.Linear(16, 1).cuda()
        average = copy.deepcopy(maker)
        optimizers = [torch.optim.Adam(net.parameters()) for net in (critic, maker)]
        scaler = torch.amp.GradScaler(init_scale=1024)
        while True:
            for sign, optimizer in zip((1, -1), optimizers):
                optimizer.zero_grad()
                with torch.autocast("cuda"):
                    loss = F.softplus(sign * critic(maker(torch.randn(32, 4).cuda()))).mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
            scaler.update()
    """
    project.write(gan, start=DATA)
    run = project.run(steps=2)
    assert [(u.step, u.optimizer) for u in run.updates] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert sorted(run.sizes) == ["critic.bias", "critic.weight", "maker.bias", "maker.weight"]


def test_a_guard_that_drops_an_update_still_ends_the_step(project):
    project.write("""
        def step(batch):
            optimizer.zero_grad()
            scaler.scale(forward(batch)).backward()
            if all(p.grad.isfinite().all() for p in model.parameters()):
                scaler.step(optimizer)
                scaler.update()

        train()
    """)
    assert project.verdict("scaler", timeout=60).findings[0].code == "no-backoff"


@pytest.mark.parametrize("reaction", ["sys.exit(1)", "return"])
def test_a_loss_that_a_guard_refuses_is_traced_to_its_cause(project, reaction):
    project.write(f"""
        import math

        def step(batch):
            with torch.autocast("cuda"):
                logits = model(batch[0].cuda()) * 1e6  # fault
                loss = F.cross_entropy(logits, batch[1].cuda())
            if not math.isfinite(loss.item()):
                {reaction}
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        train()
    """)
    cause = project.verdict(timeout=60).findings[0]
    assert (cause.code, cause.line) == ("forward-overflow", project.marked_line())


def test_what_cuda_scripts_use_works_and_repeats(project):
    project.write("""
        import random
        import numpy

        random.seed()
        x *= numpy.random.default_rng().random() + random.random()
        device = torch.accelerator.current_accelerator()
        torch.cuda.manual_seed_all(torch.seed())
        generator = torch.Generator(device).manual_seed(1)
        torch.save(model.state_dict(), "start.pt")
        assert torch.load("start.pt", map_location="cpu")["0.bias"].is_cpu
        model.load_state_dict(torch.load("start.pt", map_location=device, mmap=True))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        loader = torch.utils.data.DataLoader(
            dataset, 32, True, num_workers=2, pin_memory=True, multiprocessing_context="fork"
        )
        stream, event = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
        for inputs, labels in loader:
            assert inputs.is_pinned()
            with torch.cuda.stream(stream):
                inputs = inputs.to(device, non_blocking=True)
                inputs += torch.randn(inputs.shape, device=device, generator=generator) / 10
            torch.cuda.current_stream().wait_stream(stream)
            step((inputs, labels))
            event.record()
            assert torch.cuda.max_memory_allocated() > 0
    """)
    one, other = project.run(), project.run()
    assert one.crash is None
    assert len(one.losses) == 3 and one.losses == other.losses
    assert project.run(seed=1).losses != one.losses


def test_a_seed_from_the_clock_is_an_error_and_no_verdict(project):
    project.write("import time; torch.manual_seed(time.time_ns()); train()")
    verdict = project.verdict("parity")
    assert verdict.outcome == "error" and "fixed seed" in verdict.reason


def test_a_script_that_ends_soon_is_judged_on_what_there_was(project):
    project.write("train(1); sys.exit(0)")
    verdicts = project.examine(["runs", "parity"], steps=30)
    assert_quiet(verdicts)
    assert verdicts["runs"].metrics["steps"] == 8


def test_what_cannot_be_simulated_is_named(project):
    project.write("graph = torch.cuda.cudart().cudaMalloc")
    verdict = project.verdict()
    assert (
        verdict.outcome == "error" and "cannot simulate a call to the CUDA driver" in verdict.reason
    )


def test_modes_that_cast_the_model_are_skipped(project):
    verdict = project.verdict(mode="fp16_master")
    assert verdict.outcome == "skipped" and "builds its own" in verdict.reason


@pytest.mark.slow
def test_input_range_varies_what_goes_into_the_model(project):
    project.write("train()")
    verdict = project.verdict(input_range=(9e4, 1e5))
    assert verdict.outcome == "failed" and "inside input_range" in verdict.reason


def test_a_script_for_torchrun_gets_its_ranks(project):
    project.write("""
        torch.distributed.init_process_group("nccl")
        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank)
        model = nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[rank])
        x += rank
        train()
    """)
    first = project.run(world_size=2)
    assert first.crash is None
    (second,) = first.other_ranks
    assert first.losses != second.losses
    assert first.end["0.weight"].equal(second.end["0.weight"])


@pytest.mark.parametrize(
    "change",
    [
        "assert torch.cuda.is_available()",
        "torch.autocast = lambda device: torch.amp.autocast(device, enabled=on_gpu)",
    ],
)
def test_a_script_that_needs_a_gpu_for_amp_is_skipped_on_the_cpu(project, change):
    start = LOOP.replace(".cuda()", ".to('cuda' if torch.cuda.is_available() else 'cpu')")
    project.write(f"on_gpu = torch.cuda.is_available()\n{change}\ntrain()", start)
    for check in "runs", "memory":
        verdict = project.verdict(check, profile="cpu", mode="bf16")
        assert (verdict.outcome, verdict.reason) == ("skipped", "The step is written for CUDA.")


def test_the_allocator_is_read_in_the_scripts_own_process(project):
    """The path for a real GPU, with the virtual one's count of live bytes in its place."""
    project.write("train()")
    settings = make_settings()
    script = Script(project.source, settings, project.scratch, lambda text: None)
    weights = 4 * (16 * 32 + 32 + 32 * 4 + 4)
    footprint = script.drive(find_profile("t4"), find_mode("fp16"), MemoryGauge(), None)
    assert 4 * weights < footprint.allocated < 16 * weights


def test_a_script_for_the_cpu_is_measured_there(project):
    project.write("train()", start=LOOP.replace(".cuda()", "").replace('"cuda"', '"cpu"'))
    verdicts = project.examine(["runs", "memory", "speed"], profile="cpu", mode="bf16")
    assert [verdict.evidence for verdict in verdicts.values()] == ["measured"] * 3
    assert verdicts["runs"].outcome == verdicts["memory"].outcome == "passed"
    assert verdicts["speed"].metrics["step_ms"] > 0


def test_gradient_caching_is_one_step_with_one_loss(project):
    project.write("""
        for inputs, labels in loader:
            optimizer.zero_grad()
            with torch.no_grad(), torch.autocast("cuda"):
                cached = model(inputs.cuda()).float()
            scaler.scale(F.cross_entropy(cached.requires_grad_(), labels.cuda())).backward()
            for part, gradient in zip(inputs.split(16), cached.grad.split(16)):
                with torch.autocast("cuda"):
                    logits = model(part.cuda())
                (logits * gradient).sum().backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    run = project.run()
    assert [update.step for update in run.updates] == [0, 1, 2]
    assert all(1 < loss < 2 for loss in run.losses)
    assert project.verdict("parity").outcome == "passed"


def test_a_script_that_trains_in_plain_bfloat16_is_not_held_to_fp16(project):
    project.write("""
        model.bfloat16()
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs.cuda().bfloat16()).float(), labels.cuda()).backward()
            optimizer.step()
    """)
    report = ampcheck.check(script=str(project.source.path), profiles="a100", checks="runs")
    assert {r.mode: r.outcome for r in report.results} == {"fp16": "skipped", "bf16": "passed"}
    assert project.verdict("runs", mode="fp16").outcome == "failed"


def test_cycles_are_collected_in_a_script_as_in_any_program(project):
    project.write("""
        import weakref

        cycle = nn.Identity()
        cycle.itself = [cycle]
        remains, cycle = weakref.ref(cycle), None
        kept = [[] for _ in range(1_000_000)]
        assert remains() is None
        train()
    """)
    run = project.run(steps=3)
    assert (run.crash, run.steps) == (None, 3)


def test_workers_that_race_are_reduced_to_one(project):
    project.write(
        """
        import multiprocessing, time

        def produce(queue):
            for batch in loader:
                # Stands for the order in which several workers finish.
                shift = time.time_ns() // 1000 % 997 if os.cpu_count() > 1 else 0
                queue.put([(batch[0] + torch.randn(997, 16)[shift]).numpy(), batch[1].numpy()])

        queue = multiprocessing.Queue()
        multiprocessing.get_context("fork").Process(target=produce, args=(queue,)).start()
        for _ in range(8):
            step([torch.from_numpy(each) for each in queue.get()])
        """
    )
    assert project.verdict("parity").outcome == "passed"


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no TorchScript")
def test_a_model_that_is_traced_between_two_steps(project):
    project.write(
        """
        model.register_forward_hook(lambda module, inputs, output: print(output.max().item()))
        for number, batch in enumerate(loader):
            step(batch)
            if number == 0:
                torch.jit.trace(model, batch[0].cuda(), check_trace=False)
        """
    )
    assert project.verdict("parity").outcome == "passed"


def test_seeds_from_uuid4(project):
    project.write(
        """
        import uuid
        torch.manual_seed(uuid.uuid4().int % 2**32)
        train()
        """
    )
    assert project.verdict("parity").outcome == "passed"


def test_an_overflow_is_injected_after_a_replay_and_not_in_the_capture(project):
    project.write(
        """
        batch = [each.cuda() for each in next(iter(loader))]
        for _ in range(3):
            step(batch)
        graph = torch.cuda.CUDAGraph()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            scaler.scale(forward(batch)).backward()
        for _ in range(60):
            graph.replay()
            scaler.step(optimizer)
            scaler.update()
        """
    )
    verdict = project.verdict("scaler")
    assert verdict.outcome == "passed", verdict.reason


def test_a_model_that_is_only_called_through_reentrant_checkpointing(project):
    project.write(
        """
        from torch.utils.checkpoint import checkpoint

        def forward(batch):
            with torch.autocast("cuda"):
                logits = checkpoint(model, batch[0].cuda().requires_grad_(), use_reentrant=True)
                return F.cross_entropy(logits, batch[1].cuda())

        train()
        """
    )
    assert project.verdict("gradients").outcome == "passed"
