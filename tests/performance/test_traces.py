"""The recorder and the hollow tensors, held to sums by hand and to steps that really run."""

import pickle
from collections import Counter

import pytest
import torch
from checking import write_model
from torch.profiler import profile as torch_profile

from ampcheck.cases.settings import make_settings
from ampcheck.cases.source import ModuleSource
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import BASELINE, MODES
from ampcheck.performance.cost.memory import live_peak, max_batch, step_memory
from ampcheck.performance.cost.recorder import Recorder
from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.shares import shares
from ampcheck.performance.tracing import Method, Tracer
from ampcheck.performance.workload import Workload

A100, CPU, FP16 = find_profile("a100"), find_profile("cpu"), MODES["fp16"]

CNN = """
    def make_model():
        body = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*body, nn.Flatten(), nn.Dropout(), nn.Linear(1024, 4))

    def make_data():
        return [(torch.randn(16, 3, 16, 16), torch.randint(4, (16,)))]
"""
TRANSFORMER = """
    def make_model():
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        return nn.Sequential(layer, nn.Flatten(), nn.Linear(32 * LENGTH, 4))

    LENGTH = 64

    def make_data():
        return [(torch.randn(8, LENGTH, 32), torch.randint(4, (8,)))]
"""
LSTM = """
    def make_model():
        return nn.LSTM(16, 24, num_layers=2, batch_first=True)

    def make_data():
        return [torch.randn(8, 10, 16)]

    def compute_loss(model, batch):
        return model(batch)[0].float().sum()
"""
CHECKPOINTED = """
    from torch.utils.checkpoint import checkpoint

    def make_model():
        return nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64) for _ in range(4)))

    def make_data():
        return [torch.randn(16, 16, 32)]

    def compute_loss(model, hidden):
        for layer in model:
            hidden = checkpoint(layer, hidden, use_reentrant=False) if FIXED else layer(hidden)
        return hidden.sum()
"""


@pytest.fixture
def tracer(tmp_path):
    def make(changes="", fixed=False, **settings):
        source = ModuleSource(path=write_model(tmp_path, changes, fixed))
        return Tracer(Workload(source, make_settings(**settings)), lambda text: None)

    return make


def flops(trace):
    return shares(trace, A100, FP16).flops / trace.steps


def names(trace):
    return Counter(trace.calls[number].name for number in trace.steady_ops)


def test_the_recorder_follows_storages_not_views():
    with Recorder() as recorder:
        first = torch.ones(1000)
        view = (first * 2)[:10]
        del first
        last = torch.ones(250)
    assert live_peak(recorder.trace()) == 8000
    recorder.mark_steady()
    assert live_peak(recorder.trace()) == view.untyped_storage().nbytes() + last.nbytes == 5000


def test_tensor_lifetimes_agree_with_torchs_own_allocation_events():
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    batch = torch.randn(512, 64)
    with torch_profile(profile_memory=True) as profiler:
        model(batch).square().sum().backward()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = sum(tensor.nbytes for tensor in (batch, *model.parameters()))
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    model.zero_grad()
    with Recorder() as recorder:
        model(batch).square().sum().backward()
    assert live_peak(recorder.trace()) == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize("model", ["", CNN, TRANSFORMER, LSTM], ids=["mlp", "cnn", "attn", "lstm"])
@pytest.mark.parametrize("mode", [BASELINE, MODES["bf16"]], ids=["baseline", "bf16"])
def test_estimated_memory_is_within_5_percent_of_the_cpus_measured(tracer, model, mode):
    tracer = tracer(model)
    traced = tracer.traced(CPU, mode)
    assert traced.method is Method.HOLLOW or model is LSTM
    measured = live_peak(tracer.as_given(CPU, mode).trace)
    assert live_peak(traced.trace) == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("model", [CNN, TRANSFORMER, LSTM], ids=["cnn", "transformer", "lstm"])
def test_hollow_and_real_traces_agree_on_the_gpu(tracer, model):
    tracer = tracer(model + "\n    def make_scaler(): return torch.amp.GradScaler(init_scale=1)")
    hollow, real = tracer.traced(A100, FP16).trace, tracer.as_given(A100, FP16).trace
    assert flops(hollow) == flops(real)
    assert live_peak(hollow) == pytest.approx(live_peak(real), rel=0.05)
    assert not [call.name for call in hollow.calls if work_of(call).guessed]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        # Three passes for each layer, but the input needs no gradient.
        ("", 2 * 32 * (2 * 16 * 32 + 3 * 32 * 4)),
        (CNN, 2 * 16 * (2 * 256 * 27 * 16 + 3 * 1024 * 4)),
        (LSTM, 2 * 80 * 3 * 96 * (16 + 3 * 24)),
    ],
    ids=["mlp", "cnn", "lstm"],
)
def test_flops_by_hand(tracer, model, expected):
    assert flops(tracer(model).traced(A100, FP16).trace) == expected


def test_scaling_a_trace_gives_the_trace_of_that_batch(tracer):
    scaled = tracer(TRANSFORMER).traced(A100, FP16).scalable.at(1000)
    direct = pickle.loads(pickle.dumps(tracer(TRANSFORMER, batch_size=1000).traced(A100, FP16)))
    assert (flops(scaled), live_peak(scaled)) == (flops(direct.trace), live_peak(direct.trace))


@pytest.mark.parametrize("batch_size", [1, 16])
def test_the_largest_batch_fits_and_a_tenth_more_does_not(tracer, batch_size):
    largest = max_batch(tracer(CNN, batch_size=batch_size).traced(A100, FP16).scalable, A100)
    for batch, fits in (largest, True), (int(largest * 1.1), False):
        trace = tracer(CNN, batch_size=batch).traced(A100, FP16).trace
        assert (step_memory(trace, A100, FP16).needed_mib <= 40 * 1024) == fits


def test_only_a_gpu_without_fused_attention_keeps_the_whole_score_matrix(tracer):
    tracer = tracer(TRANSFORMER.replace("= 64", "= 1024"))
    fused, unfused = (tracer.traced(find_profile(name), FP16) for name in ("t4", "k80"))
    assert tracer.traced(A100, FP16) is fused
    assert (names(fused.trace)["attention"], names(unfused.trace)["attention"]) == (1, 0)
    scores = 8 * 2 * 1024 * 1024 * 4
    assert live_peak(fused.trace) < scores < live_peak(unfused.trace)


def test_checkpointing_trades_work_for_memory(tracer):
    plain, saving = (tracer(CHECKPOINTED, fixed).traced(A100, FP16) for fixed in (False, True))
    assert saving.method is Method.HOLLOW
    assert live_peak(saving.trace) < 0.8 * live_peak(plain.trace)
    assert flops(saving.trace) > 1.2 * flops(plain.trace)


def test_accumulation_is_traced_over_a_whole_update(tracer):
    step = """
        calls = []

        def train_step(model, batch, optimizer, scaler):
            loss = forward(model, batch)
            scaler.scale(loss).backward()
            calls.append(loss.item())
            if len(calls) % 3 == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            return loss
    """
    traced = tracer(step).traced(A100, FP16)
    assert (traced.method, traced.trace.steps) == (Method.HOLLOW, 3)
    assert names(traced.trace)["_foreach_addcdiv_"] == 1


@pytest.mark.parametrize(
    ("selection", "method"),
    [
        ("scores[labels >= 0]", Method.HOLLOW),
        ("scores[: int(labels.ge(0).sum())]", Method.HOLLOW),
        ("scores[scores.isfinite().all(1)]", Method.REAL),
        ("scores if scores.isfinite().all().item() else None", Method.REAL),
        ("scores[scores.isfinite().all(1).tolist()]", Method.REAL),
    ],
)
def test_data_dependent_steps_are_estimated_at_any_batch(tracer, selection, method):
    loss = f"""
        def compute_loss(model, batch):
            scores, labels = model[:2](batch[0]), batch[1]
            return model[2]({selection}).float().square().mean()
    """
    traced = tracer(loss, batch_size=6400).traced(A100, FP16)
    assert traced.method is method
    assert flops(traced.trace) == 2 * 6400 * (2 * 16 * 32 + 3 * 32 * 4)


def test_packed_sequences_cost_what_their_lengths_say(tracer):
    packed = """
    def compute_loss(model, batch):
        lengths = [10, 5] * (len(batch) // 2)
        packed = nn.utils.rnn.pack_padded_sequence(batch, lengths, True, enforce_sorted=False)
        return model(packed)[0].data.float().mean()
    """
    trace = tracer(LSTM + packed, batch_size=800).traced(A100, FP16).trace
    assert flops(trace) == 2 * 6000 * 3 * 96 * (16 + 3 * 24)


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="Needs torch 2.10.")
def test_experts_cost_one_product_for_each_row(tracer):
    experts = """
        def make_model():
            return nn.ParameterList([torch.randn(4, 16, 64)])

        def compute_loss(model, batch):
            ends = torch.arange(1, 5, device="cuda", dtype=torch.int32) * (len(batch[0]) // 4)
            return F.grouped_mm(batch[0], model[0], offs=ends).square().sum()
    """
    traced = tracer(experts, batch_size=3200).traced(A100, FP16)
    assert traced.method is Method.HOLLOW
    assert flops(traced.trace) == 2 * 3200 * 16 * 64 * 2


def test_tracing_leaves_a_shared_backbone_as_it_was(tracer, tmp_path):
    (tmp_path / "shared_backbone.py").write_text(
        "import functools, torch\nget = functools.cache(lambda: torch.nn.Linear(16, 8192))"
    )
    tracer = tracer("""
        import shared_backbone

        def make_model():
            return nn.Sequential(shared_backbone.get(), nn.Linear(8192, 16))
    """)
    first = tracer.traced(A100, FP16)
    backbone = __import__("shared_backbone").get()
    weight = backbone.weight.detach().clone()
    second = tracer.traced(A100, BASELINE)
    assert (first.method, second.method) == (Method.HOLLOW, Method.UNINITIALISED)
    assert weight.std().item() == pytest.approx(0.25 / 3**0.5, rel=0.05)
    assert torch.equal(backbone.weight, weight) and backbone.weight.grad is None
