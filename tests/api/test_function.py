"""`ampcheck.assert_matches_fp32`."""

import copy
import inspect
import os
import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.distributions import Beta
from torch.nn import functional as F

import ampcheck
from ampcheck import InputError, assert_matches_fp32

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def root_mean_square(x):
    return (x * x).mean(-1).sqrt()  # fault


def smooth_size(x):
    return (x * x + 1e-8).sqrt()  # fault


def gram(x):
    return x @ x.T / x.numel()  # fault


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2  # fault


def masked(x):
    return x.masked_fill(x < 0, -1e9).softmax(-1)  # fault


def positions(x):
    places = torch.arange(len(x), device=x.device, dtype=x.dtype)  # fault
    return x * places.sin()[:, None]


def determinant(x):
    return torch.linalg.det(x)  # fault


def on_the_cpu(x):
    return x + torch.ones(x.shape)  # fault


def as_a_number(x):
    return float((x.detach() * x.detach()).max())  # fault


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if "# fault" in line)


@pytest.mark.parametrize(
    ("function", "make_input", "mode", "code"),
    [
        (root_mean_square, lambda: 300 * torch.randn(4, 64), "fp16_true", "forward-overflow"),
        (smooth_size, lambda: torch.randn(8, 64).relu(), "fp16_true", "flushed-to-zero"),
        (gram, lambda: 100 * torch.randn(4, 64), "fp16", "forward-overflow"),
        (variance, lambda: 100 + torch.randn(16, 64), "bf16_true", "precision-loss"),
        (masked, lambda: torch.randn(4, 64), "fp16_true", "constant-overflow"),
        (positions, lambda: torch.randn(1000, 4), "bf16_true", "precision-loss"),
        (determinant, lambda: torch.randn(4, 3, 3), "bf16_true", "missing-kernel"),
        (on_the_cpu, lambda: torch.randn(4, 4), "bf16", "device-mismatch"),
        (as_a_number, lambda: 300 * torch.randn(4, 4), "fp16_true", "forward-overflow"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_fault_names_its_line_and_its_finding(function, make_input, mode, code):
    with pytest.raises(AssertionError) as failure:
        assert_matches_fp32(function, make_input(), profiles="a100", modes=mode)
    for part in (f"test_function.py:{line_of(function)}\n", code, mode, "simulated"):
        assert part in str(failure.value)


def test_gradients_can_be_left_out():
    assert_matches_fp32(smooth_size, torch.randn(8, 64).relu(), gradients=False)


def test_a_wrong_backward_pass_in_half_precision_fails():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return gradient * ((2 * context.saved_tensors[0] + 4096) - 4096)

    with pytest.raises(AssertionError, match=r"The gradient .*differs from FP32's"):
        assert_matches_fp32(Square.apply, torch.randn(8, 8))


def test_a_layers_fault_names_the_submodule_and_tries_the_fix():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Softmax(-1))
    nn.init.constant_(model[2].bias, 1e5)
    with pytest.raises(AssertionError, match=r'keep_fp32\(model, "2"\) \(tried'):
        assert_matches_fp32(model, torch.randn(4, 8), modes="fp16", gradients=False)


def test_a_fault_in_torchs_own_function_points_at_the_call():
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(AssertionError, match=rf"(?s)test_function.py:{line}\n.*the check passes"):
        assert_matches_fp32(torch.exp, torch.full((4,), 20.0), gradients=False)


@dataclass
class Batch:
    values: torch.Tensor
    mask: torch.Tensor


WEIGHT, LAYER = torch.randn(8, 16, requires_grad=True), nn.Linear(16, 8)
NORM = nn.BatchNorm1d(16)
HEALTHY = {
    "layer": lambda x: (nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()), x),
    "recurrent": lambda x: (nn.LSTM(16, 8), x),
    "no weights": lambda x: (nn.Softmax(1), x),
    "labels": lambda x: (F.cross_entropy, x, torch.arange(16), torch.rand(16) + 1),
    "same tensor thrice": lambda x: (nn.MultiheadAttention(16, 2), x, x, x),
    "integers out": lambda x: (torch.argsort, x),
    "integers in": lambda x: (nn.Embedding(16, 4), torch.arange(16)),
    "dropout": lambda x: (nn.Dropout(0.5), x),
    "noise": lambda x: (lambda x: x + torch.randn_like(x) + random.random(), x),
    "in place": lambda x: (torch.relu_, x),
    "partial": lambda x: (partial(F.linear, weight=WEIGHT), x),
    "global tensor": lambda x: (lambda x: F.linear(x, WEIGHT), x),
    "global layers": lambda x: (lambda x: LAYER(NORM(x)).tanh(), x),
    "method": lambda x: (LAYER.forward, x),
    "layer as argument": lambda x: (lambda layer, x: layer(x), LAYER, x),
    "nested": lambda x: (lambda b: {"sum": b["in"].values * b["in"].mask}, {"in": Batch(x, x > 0)}),
    "numpy": lambda x: (lambda x: x.float().cpu().numpy().clip(0), x),
    "half input": lambda x: (F.gelu, x.half()),
    "double": lambda x: (nn.Linear(16, 4).double(), x.double()),
    "tiny gradients": lambda x: (lambda x: LAYER(x).float().square().mean() * 1e-2, x),
    "empty": lambda x: (nn.LayerNorm(16), x[:0]),
    "a mask of minus infinity": lambda x: (
        F.scaled_dot_product_attention,
        *[x[None]] * 3,
        nn.Transformer.generate_square_subsequent_mask(16),
    ),
    "missing labels": lambda x: (
        lambda x, y: (x - y)[~y.isnan()],
        x,
        x.where(x > 0, torch.nan) + 1,
    ),
    "a NaN for each missing label": lambda x: (torch.sub, x, x.where(x > -1, torch.nan).T),
    "a mask of -1e4": lambda x: (lambda x: x.masked_fill(torch.arange(16).to(x) > 9, -1e4), x),
    "a distribution in a distribution": lambda x: (lambda x: Beta(x.exp(), 1.0), x),
    "packed": lambda x: (nn.LSTM(16, 8), nn.utils.rnn.pack_sequence([x, x[:3]])),
    "a distribution": lambda x: (lambda x: torch.distributions.Normal(LAYER(x), 1.0), x),
    "minus infinity": lambda x: (lambda x: x.masked_fill(x < 0, -torch.inf), x),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_call_passes(name):
    assert_matches_fp32(*HEALTHY[name](torch.randn(16, 16)))
    assert WEIGHT.grad is None and LAYER.weight.grad is None and not NORM.num_batches_tracked


def test_a_function_and_a_served_model_get_the_same_verdict():
    def shifted(x):
        return x * 0.3 + 200

    x = torch.randn(16, 16)
    with pytest.raises(AssertionError, match="lost its variation"):
        assert_matches_fp32(shifted, x, modes="bf16_true")
    served = {"compute_outputs": lambda model, batch: shifted(batch), "modes": "bf16_true"}
    report = ampcheck.check(nn.Identity(), data=[x], profiles="a100", checks="outputs", **served)
    assert "lost its variation" in report.results[0].reason


@pytest.mark.parametrize("flat", [lambda x: x.log_softmax(-1), torch.sigmoid])
def test_an_activation_that_is_flat_at_the_inputs_is_no_fault(flat):
    assert_matches_fp32(flat, 0.002 * torch.randn(8, 300), modes="bf16_true")


def test_an_overflow_inside_a_returned_distribution_is_seen():
    def policy(x):
        return torch.distributions.Normal(x @ x.T, 1.0, validate_args=False)

    with pytest.raises(AssertionError, match=r"output\.loc is infinite"):
        assert_matches_fp32(policy, 300 * torch.randn(8, 32), gradients=False)


def test_a_fault_is_found_in_any_returned_object_and_beside_a_mask():
    def wrapped(x):
        scores = (x + 300) - 300  # fault
        return x, SimpleNamespace(scores=scores.masked_fill(x > 1, torch.finfo(x.dtype).min))

    with pytest.raises(AssertionError, match=rf"test_function.py:{line_of(wrapped)}\n"):
        assert_matches_fp32(wrapped, torch.randn(8, 16), modes="bf16_true", gradients=False)


def test_a_function_that_never_computes_in_16_bits_does_not_pass_in_silence():
    with pytest.warns(UserWarning, match="Nothing was checked"):
        assert_matches_fp32(lambda a: gram(torch.as_tensor(a)), numpy.ones((8, 8), "float32"))


def test_the_loss_scale_is_not_blamed_for_gradients_that_a_scaler_would_keep():
    for factor in (1e-7, 1e5):
        loss = partial(lambda x, factor: LAYER(x).float().square().mean() * factor, factor=factor)
        assert_matches_fp32(loss, torch.randn(16, 16), modes="fp16")


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.tanh, torch.tensor([3.5, -4.0])),
        (F.normalize, torch.linspace(0.01, 0.02, 32)[:, None]),
    ],
    ids=["saturated", "constant"],
)
def test_a_flat_function_is_inconclusive_and_no_failure(function, x):
    with pytest.warns(UserWarning, match="inconclusive"):
        assert_matches_fp32(function, x)


def test_gradients_that_underflow_without_a_scaler_fail():
    with pytest.raises(AssertionError, match="gradient-underflow"):
        assert_matches_fp32(
            lambda x: (x * 1e-4).float().sum() * 1e-4, torch.rand(16, 16) + 9, modes="fp16_true"
        )


def test_the_reference_gets_the_same_rounded_inputs():
    assert_matches_fp32(torch.sin, 1000 * torch.rand(16, 16))


def test_a_captured_weight_is_checked_too():
    weight = torch.full((4, 4), 300.0)
    with pytest.raises(AssertionError, match="forward-overflow"):
        assert_matches_fp32(lambda x: x @ weight, weight.clone(), modes="fp16")


def test_the_arguments_and_the_random_state_stay_as_they_were():
    def careless(x, log, array, generator):
        log.append(1)
        array += 1
        return layer(x.mul_(2)) + generator.random() + float(numpy.random.rand())

    layer, x = nn.BatchNorm1d(4), torch.randn(8, 4, requires_grad=True)
    arguments = x, [], numpy.zeros(2), numpy.random.default_rng(0)
    before = copy.deepcopy((arguments, layer.state_dict()))
    states = torch.get_rng_state(), random.getstate(), numpy.random.get_state()[1].copy()
    assert_matches_fp32(careless, *arguments)
    assert x.equal(before[0][0]) and x.grad is None and x.device.type == "cpu"
    assert arguments[1] == [] and not arguments[2].any()
    assert arguments[3].random() == before[0][3].random()
    torch.testing.assert_close(layer.state_dict(), before[1], rtol=0, atol=0)
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]
    assert (numpy.random.get_state()[1] == states[2]).all()


@pytest.mark.parametrize(
    "around", [torch.no_grad, torch.inference_mode, partial(ampcheck.virtual_gpu, "t4")]
)
def test_the_callers_state_does_not_change_the_verdict(around):
    with around():
        x = torch.randn(8, 64, device="cuda" if torch.cuda.is_available() else "cpu").relu()
        assert_matches_fp32(nn.Linear(64, 4).to(x.device), x)
        with pytest.raises(AssertionError, match="A gradient is infinite or NaN"):
            assert_matches_fp32(smooth_size, x, profiles="a100")


@pytest.mark.ampcheck(profiles="a100", modes=["fp32", "bf16"])
def test_a_marked_tests_mode_does_not_change_the_verdict(ampcheck_target):
    with pytest.raises(AssertionError, match="forward-overflow"):
        assert_matches_fp32(gram, 100 * torch.randn(4, 64), modes="fp16")
    with torch.autocast("cuda", torch.float16):
        assert gram(torch.ones(2, 2, device="cuda")).dtype == ampcheck_target.dtype


def test_a_gradient_that_fp32_lacks_too_is_named_as_unchecked():
    with pytest.warns(UserWarning, match=r"gradient of args\[0\] was not checked"):
        assert_matches_fp32(torch.sqrt, torch.arange(8.0))
    with pytest.raises(InputError, match="not finite in FP32 too"):
        assert_matches_fp32(torch.sqrt, torch.arange(8.0, requires_grad=True))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: "text", {}, "returned no numbers"),
        (lambda x: None, {}, "returned no numbers"),
        (lambda x: x * int.from_bytes(os.urandom(4)) / 2**32, {}, "is random"),
        (lambda x: x @ x[:2], {}, "fails in plain FP32 too"),
        (lambda x: (-x.abs()).log(), {}, "In plain FP32 too"),
        (nn.LazyLinear(4), {}, "lazy layers"),
        (3, {}, "needs a function"),
        (torch.sin, {"kwargs": [1]}, "must be a dict"),
        (torch.sin, {"modes": "fp17"}, "Unknown mode"),
        (torch.sin, {"profiles": "t5"}, "Did you mean"),
        (torch.sin, {"profiles": "t4", "modes": "bf16"}, "Nothing can be checked"),
    ],
)
def test_what_cannot_be_checked_is_a_clear_error(function, options, message):
    with pytest.raises(InputError, match=message):
        assert_matches_fp32(function, torch.randn(4, 4) / 8, **options)
