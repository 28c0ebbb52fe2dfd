"""`ampcheck.assert_equivalent`."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ampcheck

GENERATOR = torch.Generator().manual_seed(0)
X, WEIGHT = torch.randn(64, 32, generator=GENERATOR), torch.randn(50, 32, generator=GENERATOR) / 6
LABELS = torch.randint(50, (64,), generator=GENERATOR).masked_fill(torch.arange(64) < 9, -100)
equivalent = partial(ampcheck.assert_equivalent, profiles="a100")


def plain_loss(hidden, weight, labels, reduction="mean"):
    return F.cross_entropy((hidden @ weight.T).float(), labels, reduction=reduction)


def chunked_loss(hidden, weight, labels):
    chunks = zip(hidden.split(16), labels.split(16), strict=True)
    return sum(plain_loss(h, weight, y, "sum") for h, y in chunks) / (labels >= 0).sum()


def test_another_order_of_summation_passes():
    equivalent(chunked_loss, plain_loss, X, WEIGHT, LABELS)


def test_a_long_sum_and_a_dict_in_another_order_pass():
    long = torch.randn(2**21, generator=GENERATOR)
    equivalent(torch.norm, lambda x: x.square().sum().sqrt(), long, modes="fp32")
    equivalent(lambda x: {"a": x @ x.T, "b": x.sin()}, lambda x: {"b": x.sin(), "a": x @ x.T}, X)


class IgnoresItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sum()

    @staticmethod
    def backward(context, gradient):
        return torch.ones_like(context.saved_tensors[0])


@pytest.mark.parametrize(
    ("function", "reference", "told"),
    [
        (partial(F.gelu, approximate="tanh"), F.gelu, "output differs from the reference's"),
        (lambda x: F.layer_norm(x, (32,), eps=1e-6), lambda x: F.layer_norm(x, (32,)), "differs"),
        (lambda x: x * x.detach(), torch.square, "gradient"),
        (lambda x: x.square(), lambda x: x.square().detach(), "gets a gradient"),
        (lambda x: x.sum(0), lambda x: x.sum(0, keepdim=True), r"shape \[32\]"),
        (lambda x: x.where(x > 0, 0), lambda x: x.where(x > 0, -torch.inf), "masked values"),
        (IgnoresItsGradient.apply, torch.sum, "gradient"),
        (lambda x: x.view(7), torch.sin, "fails in FP32, and the reference does not"),
    ],
)
def test_another_meaning_fails_in_fp32(function, reference, told):
    with pytest.raises(AssertionError, match=f"(?s)in fp32.*{told}.*not-equivalent"):
        equivalent(function, reference, X)


def by_moments(x):
    return (x * x).mean(-1) - x.mean(-1) * x.mean(-1)


def test_accuracy_is_relative_to_the_references():
    variance = partial(torch.var, dim=-1, correction=0)
    with pytest.raises(AssertionError, match=r"(?s)less accurate.*bf16_true.*x.mean"):
        equivalent(by_moments, variance, X + 8, modes="bf16_true")
    equivalent(variance, by_moments, X + 8, modes="bf16_true")
    equivalent(by_moments, by_moments, X + 8, modes="bf16_true")


def test_an_overflow_that_the_reference_does_not_have():
    def naive(x):
        return (x * x).sum(-1).sqrt()

    norm = partial(torch.linalg.vector_norm, dim=-1)
    with pytest.raises(AssertionError, match=r"less accurate.*fp16_true"):
        equivalent(naive, norm, X * 200, modes="fp16_true")
    equivalent(norm, naive, X * 200, modes="fp16_true")
    with pytest.warns(UserWarning, match="the reference fails in it"):
        equivalent(
            lambda x: x / norm(x)[:, None],
            lambda x: x * naive(x)[:, None] / naive(x)[:, None] ** 2,
            X * 200,
            modes="fp16_true",
        )


def test_modules_are_matched_by_their_weights():
    layer = nn.Linear(32, 8)
    equivalent(nn.Sequential(copy.deepcopy(layer)), layer, X, modes="bf16")
    with pytest.raises(AssertionError, match="load_state_dict"):
        equivalent(nn.Linear(32, 8), layer, X, modes="bf16")


def test_running_statistics_are_compared():
    equivalent(nn.Sequential(nn.BatchNorm1d(32)), nn.BatchNorm1d(32), X, modes="bf16_true")
    with pytest.raises(AssertionError, match="The change in running_"):
        equivalent(nn.BatchNorm1d(32, momentum=0.11), nn.BatchNorm1d(32), X, modes="bf16_true")


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(32, 8)
        self.register_buffer("cache", torch.zeros(64, 8))

    def decode(self, x):
        for position, row in enumerate(x):
            self.cache[position] = self(row)
        return self.cache.clone()


def test_a_cache_that_only_one_side_fills_is_no_difference():
    layer = Caching()
    equivalent(layer.decode, layer.forward, X, modes="fp32", gradients=False)


def test_a_reference_that_does_not_work_is_bad_input():
    with pytest.raises(ampcheck.InputError, match="The reference does not work"):
        equivalent(torch.sin, lambda x: x.view(7), X)
    with pytest.raises(ampcheck.InputError, match="assert_equivalent needs a function"):
        equivalent(torch.sin, X)
