"""The values that a run produces, each stored in a form small enough to compare later.

`Run.observed` maps a `Key` to each `Observation`:

    run.observed[Key(Kind.LOSS, step=3)]
    run.observed[Key(Kind.GRADIENT, "head.weight", step=0)]
"""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ampcheck.hardware.modes import FLOAT16
from ampcheck.hooks.ops import plain_tensors
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import LARGEST_EXACT, WIDTH, sketch

FEW = 16
"""With fewer elements than this, a tensor's norm and its error depend heavily on chance."""
SMALL_SHARE = 0.25
"""An example or gradient below this fraction of the median one is judged as if it were that large.

Such a value is mostly what remains when larger terms cancel, and it carries their rounding errors.
"""
_SETTINGS = (Number, torch.Size, type(None))
_MASK = -1e8
"""Code marks masked positions with a number below this one, or with float16's lowest value."""
SMALL_MASK = -9000
"""Code also masks with -1e4, which is known by the wide gap between it and all other values."""
FP32_NOISE = 2.0**-17
"""The error that FP32's own rounding may leave in a value near 1, which is 64 epsilons."""


class Kind(StrEnum):
    """The kinds of value that a run observes."""

    LOSS = auto()
    GRADIENT = auto()
    STATE = auto()
    """A tensor that persists across steps: a weight, buffer, optimizer moment, EMA or counter."""
    VARIABLE = auto()
    """The kind of a row about state outside the model and its optimizers."""
    DECAY = auto()
    """The fraction by which an optimizer's moment shrinks in an update with zero gradients."""
    CONSTANT = auto()
    """A tensor of the first step that depends on no weight, such as positions or a mask."""
    SCORES = auto()
    """The values that the first step ranks, as a router does, with their mean removed."""
    INPUTS = auto()
    """A few numbers that tell whether a script's model got the same batch in two runs."""
    READ = auto()
    """A value that leaves torch, such as through `item`, `print`, `numpy` or `save`."""
    COUNT = auto()
    """A number that is read, but comes from no data. It is kept only if it has been in 16 bits."""
    OUTPUT = auto()
    MOMENTS = auto()
    """A sample of all the optimizers' state before a step, which a resumed script must match."""
    TOKENS = auto()
    """A checksum of a model's integer input in inference, which may come from earlier outputs."""


class Key(NamedTuple):
    """Identifies one observation. The same value has the same key in every run of a case."""

    kind: Kind
    name: str = ""
    step: int | None = None
    """The step, with state observed at its start.

    It is None in other threads, which do not keep time with the steps.
    """
    occurrence: int = 0
    """How many observations with the same name, step and site came before this one."""
    site: Site | None = None
    """For a read, the line that reads the value."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """A compact record of one tensor or number."""

    values: Tensor
    """The values or their sketch. A read has one row, and an output has one row per example."""
    shape: tuple[int, ...] = ()
    not_finite: tuple[int, ...] = ()
    """The number of infinite or NaN values in each row. They are stored as zeros in `values`."""
    masked: tuple[int, ...] = ()
    """The number of mask values (very large negative numbers) in each row, also stored as zeros."""
    has_nan: bool = False
    spread: float = 0.0
    """The norm of the values around their mean, or 0 if they are too few or constant."""
    zero_share: float = 0.0
    """The fraction of a gradient's elements that are zero, in each optimizer's first update."""
    is_element: bool = False
    """Whether it is one element of an array, which a loop may be reading one by one."""
    is_optional: bool = False
    """Whether its shape may differ, or it may be absent, because of a threshold in the code."""

    @property
    def is_discrete(self) -> bool:
        """Whether it holds integers, such as labels or tokens."""
        return not self.values.is_floating_point()

    @property
    def is_number(self) -> bool:
        return self.values.numel() == 1

    @property
    def is_finite(self) -> bool:
        return not any(self.not_finite)


def observe_number(number: float) -> Observation:
    """Records a single number. Unlike in `observe`, a value that is not finite is kept."""
    with unobserved():
        values = torch.tensor([[number]], dtype=torch.float64, device="cpu")
    not_finite = (int(not math.isfinite(number)),)
    return Observation(
        values=values, not_finite=not_finite, masked=(0,), has_nan=math.isnan(number)
    )


def observe(tensor: Tensor, by_example: bool = True) -> Observation:
    """Records a tensor. With `by_example`, each index of the first dimension gets its own row."""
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
        if not SMALL_MASK < low <= high < math.inf:
            is_finite, is_masked = rows.isfinite(), is_mask(rows, dense.dtype)
            not_finite = tuple((~is_finite).reshape(count, -1).sum(1).tolist())
            masked = tuple(is_masked.reshape(count, -1).sum(1).tolist())
            rows = rows.where(is_finite & ~is_masked, 0)
        spread, rows = spread_of(rows), rows.reshape(count, -1)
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


def is_mask(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Finds mask values. A score added to float16's lowest value may raise it by a few ulps."""
    is_lowest = (values - -FLOAT16.largest).abs() <= (256 if dtype == torch.float16 else 0)
    found = is_lowest | ((values <= _MASK) & values.isfinite())
    is_low, is_ordinary = values <= SMALL_MASK, values > SMALL_MASK / 10
    if is_ordinary.any() and (is_low | is_ordinary | values.isnan()).all():
        found |= is_low & (values > -FLOAT16.largest / 2)
    return found


def spread_of(rows: Tensor) -> float:
    """Returns the norm of the values around their mean, or 0 if they are too few or constant.

    An offset may be shared within an example or within a feature, so both means are tried and the
    smaller result counts.
    """
    if rows.numel() < FEW:
        return 0.0
    noise = FP32_NOISE * float(torch.linalg.vector_norm(rows))
    spreads = [float(torch.linalg.vector_norm(rows - rows.mean(dim, True))) for dim in (0, 1)]
    return min((spread for spread in spreads if spread > noise), default=0.0)


def example_errors(seen: Observation, expected: Observation) -> Tensor:
    """Returns each row's relative error. For integers, it is the fraction that differ."""
    with unobserved():
        if seen.shape != expected.shape or seen.is_discrete != expected.is_discrete:
            return torch.ones(len(expected.values), device="cpu")
        if expected.is_discrete:
            return (seen.values != expected.values).float().mean(1)
        is_not_finite = torch.tensor(non_finite_rows(seen, expected), device="cpu")
        return row_errors(seen.values, expected.values).masked_fill(is_not_finite, math.inf)


def non_finite_rows(seen: Observation, expected: Observation) -> list[bool]:
    """Returns for each row whether it has more non-finite values than the expected row allows.

    A value that is masked in the expected row may be infinite here.
    """
    rows = zip(seen.not_finite, expected.not_finite, expected.masked, strict=False)
    return [count > usual + masked for count, usual, masked in rows]


def row_errors(rows: Tensor, expected: Tensor) -> Tensor:
    """Returns each row's relative error, with a floor on the norm of small rows."""
    sizes = torch.linalg.vector_norm(expected, dim=1, dtype=torch.float64)
    errors = torch.linalg.vector_norm(rows - expected, dim=1, dtype=torch.float64)
    is_few = expected.shape[1] < FEW
    least = sizes.square().mean().sqrt() if is_few else SMALL_SHARE * sizes.median()
    return (errors / sizes.clamp(min=least)).nan_to_num(nan=0.0, posinf=1.0).float()


def named_parts(
    value: Any, name: str, enters_objects: bool = False, outer: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yields the leaves of a nested value, named like `output['logits']`.

    A list of numbers is one leaf. torch's pytree enters neither dataclasses nor a `UserDict`. Other
    objects are entered on request and inside a distribution. `outer` holds the ids of the values
    around this one, since an object may refer back to them.
    """
    parts: Iterable[tuple[str, Any]]
    enters_objects = enters_objects or isinstance(value, Distribution)
    if id(value) in outer:
        return
    if isinstance(value, Mapping):
        parts = ((f"[{key!r}]", item) for key, item in value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = ((f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value))
    elif isinstance(value, list | tuple | deque) and not _is_numbers(value):
        parts = ((f"[{index}]", item) for index, item in enumerate(value))
    elif enters_objects and (attributes := _attributes_of(value)):
        parts = ((f".{key}", item) for key, item in attributes.items())
    else:
        yield name, value
        return
    for suffix, part in parts:
        yield from named_parts(part, name + suffix, enters_objects, (*outer, id(value)))


def _attributes_of(value: Any) -> dict[str, Any]:
    """Returns what an object holds that may be a result. A plain number there is a setting."""
    if isinstance(value, Tensor | nn.Module | type | ModuleType | FunctionType):
        return {}
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    held = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return {name: item for name, item in held.items() if not isinstance(item, _SETTINGS)}


def named_tensors(
    value: Any, name: str = "output", enters_objects: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor, array and number in a nested value as a tensor, unless it is empty."""
    for part_name, part in named_parts(value, name, enters_objects):
        if not isinstance(part, Tensor) and _is_numbers(part):
            with unobserved():
                part = torch.tensor(part, device="cpu")
        if isinstance(part, Tensor) and part.numel():
            yield part_name, part


def _is_numbers(value: Any) -> bool:
    """Whether the value is a number, a list of numbers, or a numeric NumPy array."""
    if isinstance(value, list):
        return all(isinstance(item, Number) for item in value)
    return isinstance(value, Number) or getattr(getattr(value, "dtype", 0), "kind", "O") in "biufc"
