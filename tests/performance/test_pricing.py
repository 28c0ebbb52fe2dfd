import pytest

from ampcheck.hardware.catalog import all_profiles, find_profile
from ampcheck.hardware.modes import BASELINE, MODES
from ampcheck.hooks.sites import Site
from ampcheck.performance.cost.constants import CONSTANTS
from ampcheck.performance.cost.pricing import Pricer
from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.timeline import step_time
from ampcheck.performance.cost.trace import Call, Operand, Trace
from ampcheck.performance.cost.work import Product

A100 = find_profile("a100")
GPUS = [profile for profile in all_profiles() if not profile.is_cpu]


def tflops(profile, dtype, size=8192, mode=BASELINE):
    product = Product(m=size, n=size, k=size, dtype=dtype, bytes=6 * size**2, sizes=(size,))
    return product.flops / Pricer(profile, mode).seconds(product) / 1e12


def trace_of(*calls):
    ops = tuple(range(len(calls)))
    return Trace(calls=calls, ops=ops, places=(Site(),) * len(ops), blocks=(), events=())


def relu(elements):
    operand = Operand((elements,), "float32", 4)
    return Call("relu", (operand,), (operand,), (("pointwise", True),))


@pytest.mark.parametrize("profile", GPUS, ids=lambda profile: profile.name)
def test_a_large_matmul_comes_near_the_peak_and_never_past_it(profile):
    peaks = {
        "float32": profile.fp32_tflops,
        "float16": profile.tensor_tflops or profile.fp32_tflops,
    }
    for dtype, peak in peaks.items():
        assert 0.4 < tflops(profile, dtype) / (peak * profile.sustained_clock) < 1


def test_tf32_speeds_up_matmul_only_when_it_is_on_and_present():
    assert tflops(A100, "float32", mode=MODES["tf32"]) > 4 * tflops(A100, "float32")
    t4 = find_profile("t4")
    assert tflops(t4, "float32", mode=MODES["tf32"]) == tflops(t4, "float32")


def test_an_odd_size_is_slower_today_and_far_slower_on_old_libraries():
    today, old = (tflops(find_profile(name), "float16", 8191) for name in ("v100", "v100_cudnn7"))
    assert old < today / 2 < today < 0.7 * tflops(find_profile("v100"), "float16")


def test_a_large_pointwise_op_runs_at_the_memory_bandwidth():
    seconds = 8e9 / (A100.bandwidth_gb_s * 1e9 * A100.bandwidth_efficiency)
    time = step_time(trace_of(relu(10**9)), A100, BASELINE)
    assert time.step_ms == pytest.approx(seconds * 1e3, rel=0.01)
    assert not time.too_small


def test_small_ops_run_at_the_hosts_pace():
    time = step_time(trace_of(*[relu(10)] * 100), A100, BASELINE)
    assert time.step_ms == pytest.approx(100 * CONSTANTS.host_us_per_op / 1e3)
    assert time.too_small


def test_reading_a_value_stops_the_host_from_running_ahead():
    read = Call("_local_scalar_dense", (Operand((), "float32", 4),))
    large, small = relu(10**9), [relu(10)] * 100
    hidden = step_time(trace_of(large, *small), A100, BASELINE)
    waiting = step_time(trace_of(large, read, *small), A100, BASELINE)
    assert hidden.step_ms < hidden.gpu_ms + hidden.host_ms / 2
    assert waiting.step_ms == pytest.approx(waiting.gpu_ms + waiting.host_ms, rel=0.02)


def test_an_op_without_a_rule_is_marked_and_still_priced():
    work = work_of(relu(1000)._replace(name="my_kernel", options=()))
    assert work.guessed
    assert [kernel.bytes for kernel in work.kernels] == [8000]
