"""Observes the first step's tensors that depend on no weight, and the scores of its rankings.

Every result that is computed from a weight is marked. A tensor without the mark, such as a table of
positions, a mask or the batch, is observed where an op combines it with one that has the mark.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.hooks.op_names import usual_name
from ampcheck.hooks.ops import (
    UNINITIALISED,
    Op,
    is_view,
    mutates,
    op_name,
    outputs_of,
    overloads,
    storage_of,
    tensors_in,
    written,
)
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import WIDTH
from ampcheck.hooks.tags import Tag
from ampcheck.run.observations import FEW, SMALL_MASK, Key, Kind, Observation, is_mask, observe
from ampcheck.run.watch import choices
from ampcheck.run.watch.earlier import Earlier
from ampcheck.run.watch.randomness import is_random
from ampcheck.run.watch.state import RunState

_FROM_WEIGHTS = Tag[object]("from_weights")
_LOOKUPS = overloads("index.Tensor index_select.default gather.default")
"""A step uses only a few entries of a schedule, so the whole table is observed at these ops."""
_SAME_IN_EVERY_RUN = {"rand", "randn", "randint", "randperm", "uniform_", "normal_", "random_"}
"""Draws whose result does not depend on a probability that may have been rounded."""
_SELECTING = overloads("nonzero _unique2 unique_dim unique_consecutive")
_SAMPLED_ROWS = 64


class Constants:
    """Adds `Kind.CONSTANT` and `Kind.SCORES` to `Run.observed`."""

    def __init__(self, state: RunState, on_observe: Callable[[Site, Tensor], None]) -> None:
        self._state, self._on_observe = state, on_observe
        self._counts: Counter[tuple[str, Site]] = Counter()
        self._knows_origins = True
        self._mark = object()
        """Tells this run's tags from those of an earlier run."""
        self._earlier = Earlier(state) if state.plan.late else None

    def note(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Call it after each op of the first step, outside backward and the optimizer."""
        if is_view(op):
            return
        name = op_name(op)
        takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
        # A fused attention kernel takes its mask by keyword.
        inputs = [] if takes_only_a_shape else tensors_in([*args, *kwargs.values()])
        constants = [tensor for tensor in inputs if not self._is_from_weights(tensor)]
        is_mixed = len(constants) < len(inputs)
        is_unknown = op in UNINITIALISED or (
            is_random(op) and name.removesuffix("_like") not in _SAME_IN_EVERY_RUN
        )
        targets = written(op, args, kwargs) if mutates(op) else []
        if "batch_norm" in name:  # Its kernel updates the running statistics, and does not say so.
            targets = [*outputs_of(result), *(t for t in constants if t is not args[0])]
        if is_mixed and self._has_a_size_from_weights(op, inputs):
            self._knows_origins = False  # A later `arange` or `randperm` may be given that size.
        if self._earlier is not None and is_mixed:
            self._earlier.note_use(constants)
        elif self._earlier is not None:
            self._earlier.pass_on(constants, targets or outputs_of(result))
        if is_mixed or is_unknown:
            for output in targets or outputs_of(result):
                _FROM_WEIGHTS.set(storage_of(output), self._mark)
        elif op in _LOOKUPS:
            self._observe_constant(op, args[0])
        elif name == "mul" and isinstance(result, Tensor):
            # A coefficient of each example, such as a noise level, is small beside the product.
            for tensor in constants:
                if tensor.numel() < result.numel():
                    self._observe_constant(op, tensor)
        for tensor in constants if is_mixed else ():
            if not any(tensor is target for target in targets):
                self._observe_constant(op, tensor)
        if op in choices.RANKINGS and choices.is_choice(op, args, kwargs):
            self._observe_scores(op, args, kwargs)

    def note_gradients(self, result: Any) -> None:
        """Call it with the result of each op of the first step's backward passes."""
        for output in outputs_of(result):
            _FROM_WEIGHTS.set(storage_of(output), self._mark)

    def note_read(self, tensor: Tensor) -> None:
        """An action or a label that leaves torch may come back, as an environment's next state."""
        is_a_metric = tensor.numel() == 1 and tensor.is_floating_point()
        if not is_a_metric and self._is_from_weights(tensor):
            self._knows_origins = False

    def _has_a_size_from_weights(self, op: Op, inputs: list[Tensor]) -> bool:
        masks = [tensor for tensor in inputs[1:] if tensor.dtype == torch.bool]
        is_masking = op_name(op) in ("index", "masked_select")
        return op in _SELECTING or (is_masking and any(map(self._is_from_weights, masks)))

    def _is_from_weights(self, tensor: Tensor) -> bool:
        if tensor.requires_grad or isinstance(tensor, nn.Parameter):
            return True
        storage = storage_of(tensor)
        is_marked = _FROM_WEIGHTS.get(storage) is self._mark
        return is_marked or id(storage) in self._state.weight_storages

    def _observe_constant(self, op: Op, tensor: Tensor) -> None:
        if not (self._knows_origins and tensor.numel() > 1 and choices.has_plain_values(tensor)):
            return
        if self._earlier is not None and self._earlier.is_behind(tensor):
            return
        if key := self._key(Kind.CONSTANT, "input", op, tensor):
            with unobserved():
                # The stride is odd so as not to line up with rows.
                sample = tensor.flatten()[:: tensor.numel() // WIDTH // 2 * 2 + 1]
                sample = sample.float() if sample.is_floating_point() else sample
                seen = Observation(values=sample.to("cpu", copy=True), masked=(_masked(tensor),))
                self._keep(key, seen, tensor)

    def _observe_scores(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if key := self._key(Kind.SCORES, "scores", op, args[0]):
            with unobserved():
                scores, dim = choices.ranked_scores(op, args, kwargs)
                rows = scores.movedim(dim, -1).reshape(-1, scores.shape[dim])
                sample = choices.centred(rows[:: len(rows) // _SAMPLED_ROWS + 1], -1)
                self._keep(key, observe(sample, by_example=False), args[0])

    def _key(self, kind: Kind, role: str, op: Op, tensor: Tensor) -> Key | None:
        """Returns the tensor's key, or None if it is left out of a long loop's observations."""
        name = f"the {role} of `{usual_name(op_name(op))}` with shape {list(tensor.shape)}"
        site = self._state.site()
        occurrence = self._counts[name, site]
        self._counts[name, site] += 1
        is_kept = occurrence < FEW or occurrence.bit_count() == 1
        return Key(kind, name, 0, occurrence, site) if is_kept else None

    def _keep(self, key: Key, seen: Observation, tensor: Tensor) -> None:
        self._state.run.observed[key] = seen
        self._on_observe(key.site or Site(), tensor)


def _masked(tensor: Tensor) -> int:
    """Returns how many positions a mask leaves out. A sample could miss a few wrong ones."""
    if tensor.dtype == torch.bool:
        return tensor.numel() - int(tensor.count_nonzero())
    if not tensor.is_floating_point() or tensor.amin() > SMALL_MASK:
        return 0
    values = tensor.float()
    is_low = values <= SMALL_MASK
    # Across a wide gap any low value masks, such as float16's lowest plus a bias, or half of it.
    if (is_low | (values > SMALL_MASK / 10)).all():
        return int(is_low.count_nonzero())
    return int((is_mask(values, tensor.dtype) | values.isneginf()).count_nonzero())
