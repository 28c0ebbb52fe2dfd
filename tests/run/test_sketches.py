"""Sketches keep the norms and distances on which the limits are built."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ampcheck.hooks.sketch import WIDTH, checksum, norm, norms, sketch

seeded = settings(derandomize=True, database=None, max_examples=40, deadline=None)


@seeded
@given(st.integers(1, 300), st.sampled_from([1, 64, 768, WIDTH - 1, 2048]), st.floats(0, 3))
def test_a_sketch_keeps_the_distance_between_tensors(rows, columns, offset):
    generator = torch.Generator().manual_seed(rows)
    one, step = torch.randn(2, rows, columns, generator=generator)
    step = step + offset * torch.randn(columns, generator=generator)
    assert norm(sketch(one + step) - sketch(one)) == pytest.approx(step.norm().item(), rel=0.06)


def test_a_sketch_keeps_the_length_of_a_uniform_change():
    for size in 5_000, 60_000, 600_000, 3_000_000:
        assert norm(sketch(torch.ones(size))) == pytest.approx(size**0.5, rel=0.06)


@seeded
@given(st.integers(20, 900), st.sampled_from([768, WIDTH, 2048, 2 * WIDTH]), st.integers(1, 3))
def test_a_sketch_keeps_the_norm_of_a_low_rank_tensor(rows, columns, rank):
    generator = torch.Generator().manual_seed(rows)
    left, right = (torch.randn(size, rank, generator=generator) + 1 for size in (rows, columns))
    tensor = left @ right.T
    assert norm(sketch(tensor)) == pytest.approx(tensor.double().norm().item(), rel=0.08)


def test_a_sketch_keeps_the_norms_of_real_gradients():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(4000, 256), layer, torch.nn.Linear(256, 4000))
    tokens = torch.randint(40, (2, 8))
    torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    exact = [gradient.norm().item() for gradient in gradients]
    assert [norm(sketch(gradient)) for gradient in gradients] == pytest.approx(exact, rel=0.06)
    assert norms(gradients) == pytest.approx(exact, rel=1e-4)


@seeded
@given(st.integers(0, 9999), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_checksum_sees_one_step_of_one_element(index, dtype):
    values = torch.ones(10_000, dtype=dtype)
    before = checksum(values)
    values[index] += torch.finfo(dtype).eps
    assert checksum(values) != before
