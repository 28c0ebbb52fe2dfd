"""A model's outputs for one batch, kept example by example."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from ampcheck.hardware.modes import BFLOAT16, FLOAT16
from ampcheck.instrument.ops import plain_tensors
from ampcheck.instrument.patching import unobserved
from ampcheck.instrument.sketch import LARGEST_EXACT, WIDTH, sketch

_SMALL_EXAMPLE = 0.25
"""An example below this share of the batch's median is judged as if it were that large."""
_FEW = 16
"""With fewer values than this, an example is near zero by chance, and the batch sets its size."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """One output tensor. Its first dimension counts as the examples."""

    shape: tuple[int, ...]
    rows: Tensor
    """For each example: its values or their sketch; of labels or tokens, them or a sample."""
    infinite: Tensor
    """For each example, how many of its values are infinite or NaN. `rows` has zeros for those."""
    masked: Tensor
    """Likewise for a dtype's lowest number, which only marks a place."""
    has_nan: bool
    is_optional: bool = False
    """Whether a threshold in the code may rightly change its shape, or leave it out."""

    @property
    def is_discrete(self) -> bool:
        return not self.rows.is_floating_point()


Outputs = dict[str, Output]


def named_tensors(value: Any, name: str = "output") -> Iterator[tuple[str, Tensor]]:
    """The tensors, arrays and numbers in a nest of them, under names such as `output["logits"]`."""
    if isinstance(value, Tensor):
        if value.numel():
            yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{name}[{key!r}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from named_tensors(getattr(value, field.name), f"{name}.{field.name}")
    elif _is_numbers(value):
        with unobserved():
            tensor = torch.tensor(value, device="cpu")
        yield from named_tensors(tensor, name)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name}[{index}]")


def _is_numbers(value: Any) -> bool:
    """A number, a list of them, or a NumPy array of them."""
    if isinstance(value, list):
        return all(isinstance(item, Number) for item in value)
    return isinstance(value, Number) or getattr(getattr(value, "dtype", 0), "kind", "O") in "biufc"


def output_of(tensor: Tensor) -> Output:
    with unobserved():
        dense = plain_tensors(tensor)[0].detach().to_dense()
        values = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
        rows = values.reshape(len(dense) if dense.dim() else 1, -1)
        infinite = masked = torch.zeros(len(rows), device="cpu")
        has_nan = False
        if not rows.is_floating_point():
            rows = rows[:, :: rows.shape[1] // LARGEST_EXACT + 1].to("cpu", torch.int64, copy=True)
        else:
            rows = rows.float()
            low, high = torch.aminmax(rows)
            if not -FLOAT16.largest / 2 < low <= high < inf:
                is_finite, is_masked, has_nan = rows.isfinite(), _is_lowest(rows), bool(low != low)
                infinite, masked = (~is_finite).sum(1).cpu(), is_masked.sum(1).cpu()
                rows = rows.where(is_finite & ~is_masked, 0)
            if rows.shape[1] > WIDTH:
                rows = torch.stack([sketch(row, largest_exact=WIDTH) for row in rows])
            rows = rows.to("cpu", copy=True)
    shape = tuple(dense.shape)
    return Output(shape=shape, rows=rows, infinite=infinite, masked=masked, has_nan=has_nan)


def _is_lowest(values: Tensor) -> Tensor:
    is_lowest_of_wide = (values <= -BFLOAT16.largest) & values.isfinite()
    return is_lowest_of_wide | (values == -FLOAT16.largest)


def example_errors(seen: Output, expected: Output) -> Tensor:
    """Each example's relative error. For labels and tokens, the share of them that differ."""
    with unobserved():
        if seen.shape != expected.shape or seen.is_discrete != expected.is_discrete:
            return torch.ones(len(expected.rows), device="cpu")
        if expected.is_discrete:
            return (seen.rows != expected.rows).float().mean(1)
        errors = row_errors(seen.rows, expected.rows)
        return errors.masked_fill(seen.infinite > expected.infinite + expected.masked, inf)


def row_errors(rows: Tensor, expected: Tensor) -> Tensor:
    sizes = torch.linalg.vector_norm(expected, dim=1, dtype=torch.float64)
    errors = torch.linalg.vector_norm(rows - expected, dim=1, dtype=torch.float64)
    is_few = expected.shape[1] < _FEW
    least = sizes.square().mean().sqrt() if is_few else _SMALL_EXAMPLE * sizes.median()
    return (errors / sizes.clamp(min=least)).nan_to_num(nan=0.0, posinf=1.0).float()
