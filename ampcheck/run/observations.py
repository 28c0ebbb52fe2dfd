"""The values that a run produces, each kept in a form that is small enough to compare later.

`Run.observed` is a table of them:

    run.observed[Key(Kind.LOSS, step=3)]
    run.observed[Key(Kind.GRADIENT, "head.weight", step=0)]
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampcheck.hardware.modes import FLOAT16
from ampcheck.hooks.ops import plain_tensors
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import LARGEST_EXACT, WIDTH, sketch

FEW = 16
"""With fewer elements than this, chance has a large say in a tensor's size and in its error."""
SMALL_SHARE = 0.25
"""An example or a gradient below this share of the median one is judged as if it were that large.

It is mostly what is left of larger terms that cancel, and carries their rounding errors.
"""
_MASK = -1e8
"""Code marks a masked place with a number below this one, or with float16's lowest."""
FP32_NOISE = 2.0**-17
"""64 of float32's epsilons: what its own rounding may leave of a value near 1."""


class Kind(StrEnum):
    LOSS = auto()
    GRADIENT = auto()
    STATE = auto()
    """A tensor that lives from step to step: a weight, a buffer, a moment, an EMA, a counter."""
    READ = auto()
    """A value that leaves torch, as through `item`, `print`, `numpy` or `save`."""
    OUTPUT = auto()
    TOKENS = auto()
    """A checksum of a served model's integer input, which a script may make of earlier outputs."""


class Key(NamedTuple):
    """Names one observation, in the same way in every run of a case."""

    kind: Kind
    name: str = ""
    step: int | None = None
    """State is observed before its step. None in a thread, whose timing is not the steps'."""
    occurrence: int = 0
    """How many with the same name, step and site came before it."""
    site: Site | None = None
    """The line that reads it."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """What is kept of one tensor or number."""

    values: Tensor
    """The values or their sketch. A read has one row, and an output one for each example."""
    shape: tuple[int, ...] = ()
    not_finite: tuple[int, ...] = ()
    """For each row, how many of its values are infinite or NaN. `values` has zeros for those."""
    masked: tuple[int, ...] = ()
    """Likewise for the large negative numbers that only mark a place."""
    has_nan: bool = False
    spread: float = 0.0
    """The norm of the values around their mean, or 0 if they are too few or constant."""
    zero_share: float = 0.0
    """Of a gradient's elements, in each optimizer's first update."""
    is_optional: bool = False
    """Whether a threshold in the code may rightly change its shape, or leave it out."""

    @property
    def is_discrete(self) -> bool:
        """Whether it holds labels or tokens."""
        return not self.values.is_floating_point()

    @property
    def is_number(self) -> bool:
        return self.values.numel() == 1

    @property
    def is_finite(self) -> bool:
        return not any(self.not_finite)


def observe_number(number: float) -> Observation:
    """Unlike a tensor's, its value is kept even if it is not finite."""
    with unobserved():
        values = torch.tensor([[number]], dtype=torch.float64, device="cpu")
    not_finite = (int(not math.isfinite(number)),)
    return Observation(
        values=values, not_finite=not_finite, masked=(0,), has_nan=math.isnan(number)
    )


def observe(tensor: Tensor, by_example: bool = True) -> Observation:
    """With `by_example`, each entry of the first dimension gets a row of its own."""
    with unobserved():
        dense = plain_tensors(tensor)[0].detach().to_dense()
        values = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
        rows = values.reshape(len(dense) if dense.dim() else 1, -1)
        count, shape = len(rows) if by_example else 1, tuple(dense.shape)
        if not rows.is_floating_point():
            rows = rows.reshape(count, -1)
            sample = rows[:, :: rows.shape[1] // LARGEST_EXACT + 1]
            return Observation(values=sample.to("cpu", torch.int64, copy=True), shape=shape)
        rows = rows.float()
        low, high = map(float, torch.aminmax(rows))
        not_finite = masked = (0,) * count
        if not -FLOAT16.largest / 2 < low <= high < math.inf:
            is_finite, is_masked = rows.isfinite(), _is_mask(rows, dense.dtype)
            not_finite = tuple((~is_finite).reshape(count, -1).sum(1).tolist())
            masked = tuple(is_masked.reshape(count, -1).sum(1).tolist())
            rows = rows.where(is_finite & ~is_masked, 0)
        spread, rows = _spread(rows), rows.reshape(count, -1)
        if rows.shape[1] > WIDTH:
            rows = torch.stack([sketch(row, largest_exact=WIDTH) for row in rows])
        return Observation(
            values=rows.to("cpu", copy=True),
            shape=shape,
            not_finite=not_finite,
            masked=masked,
            has_nan=math.isnan(low),
            spread=spread,
        )


def _is_mask(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A score that is added to float16's lowest number may raise it by a few of its steps."""
    is_lowest = (values - -FLOAT16.largest).abs() <= (256 if dtype == torch.float16 else 0)
    return is_lowest | ((values <= _MASK) & values.isfinite())


def _spread(rows: Tensor) -> float:
    """An offset may be shared by an example's values or by a feature's, so both are taken off."""
    if rows.numel() < FEW:
        return 0.0
    noise = FP32_NOISE * float(torch.linalg.vector_norm(rows))
    spreads = [float(torch.linalg.vector_norm(rows - rows.mean(dim, True))) for dim in (0, 1)]
    return min((spread for spread in spreads if spread > noise), default=0.0)


def example_errors(seen: Observation, expected: Observation) -> Tensor:
    """Each row's relative error. For labels and tokens, the share of them that differ."""
    with unobserved():
        if seen.shape != expected.shape or seen.is_discrete != expected.is_discrete:
            return torch.ones(len(expected.values), device="cpu")
        if expected.is_discrete:
            return (seen.values != expected.values).float().mean(1)
        is_spoilt = torch.tensor(spoilt_rows(seen, expected), device="cpu")
        return row_errors(seen.values, expected.values).masked_fill(is_spoilt, math.inf)


def spoilt_rows(seen: Observation, expected: Observation) -> list[bool]:
    """For each row, whether it has values that are not finite where the expected one's are."""
    rows = zip(seen.not_finite, expected.not_finite, expected.masked, strict=False)
    return [count > usual + masked for count, usual, masked in rows]


def row_errors(rows: Tensor, expected: Tensor) -> Tensor:
    sizes = torch.linalg.vector_norm(expected, dim=1, dtype=torch.float64)
    errors = torch.linalg.vector_norm(rows - expected, dim=1, dtype=torch.float64)
    is_few = expected.shape[1] < FEW
    least = sizes.square().mean().sqrt() if is_few else SMALL_SHARE * sizes.median()
    return (errors / sizes.clamp(min=least)).nan_to_num(nan=0.0, posinf=1.0).float()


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
