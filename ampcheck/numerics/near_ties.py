"""Gives a reference the discrete choices that the mixed run made between nearly equal values.

Rounding may pick another expert, label or token at a near tie, and all that follows then differs
although nothing is wrong. So one run records its choices, and an FP32 run adopts each of them if,
by FP32's own values, it was a near tie. A choice that rounding has made wrong is not adopted, and
its effect remains in the comparison.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampcheck.hardware.modes import Mode
from ampcheck.hooks.op_names import usual_name
from ampcheck.hooks.ops import Op, in_backward, op_name, outputs_of, pass_on, tensors_in
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site
from ampcheck.judge import floors
from ampcheck.run.observations import FEW
from ampcheck.run.plan import Recorded
from ampcheck.run.watch import choices
from ampcheck.run.watch.inspection import Inspector
from ampcheck.run.watch.state import RunState

_MOST_BYTES = 256 * 2**20
"""The most to record. A later choice is left to the reference, and so excuses nothing."""


class Choice(NamedTuple):
    """The result of one op in the mixed run."""

    values: Tensor
    mode: Mode
    probabilities: Tensor | None = None
    """For a sample, the probability that it had."""


class NearTie(NamedTuple):
    """The first op at which a reference adopted another choice than its own."""

    op: str
    site: Site


class _ChoiceInspector(Inspector):
    """Calls `on_choice` after each op that chooses, with a key that is the same in every run."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._counts: Counter[Hashable] = Counter()

    def wants_update(self, tensors: list[Tensor]) -> bool:
        return False

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_derivative = in_backward() and not torch.is_grad_enabled()  # Checkpointing recomputes.
        if is_derivative or not choices.is_choice(op, args, kwargs):
            return pass_on(op, args, kwargs)
        with unobserved():
            inputs = (args[0].clone(), *args[1:])  # The op may work in place.
        result = pass_on(op, args, kwargs)
        call = self.state.step_or_before, self.state.site(), op_name(op), tuple(args[0].shape)
        self._counts[call] += 1
        with unobserved():
            self.on_choice((call, self._counts[call]), op, inputs, kwargs, outputs_of(result))
        return result

    def on_choice(
        self, key: Hashable, op: Op, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> None:
        raise NotImplementedError


class RecordChoices(_ChoiceInspector):
    """The inspector that records the mixed run's choices."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._recorded, self._bytes = Recorded(), 0

    def on_choice(
        self, key: Hashable, op: Op, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> None:
        chosen = outputs[-1]
        has_nan = any(tensor.isnan().any() for tensor in tensors_in(args))
        if has_nan or self._bytes + chosen.nbytes > _MOST_BYTES:
            return
        self._bytes += chosen.nbytes
        chances = _chances(args[0], chosen).cpu() if op is choices.SAMPLING else None
        values = chosen.to("cpu", copy=True)
        self._recorded.values[key] = Choice(values, self.state.plan.mode, chances)

    def result(self) -> Recorded:
        return self._recorded


class GivenChoices(_ChoiceInspector):
    """The inspector that adopts the recorded choices where they were near ties."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._first: NearTie | None = None

    def on_choice(
        self, key: Hashable, op: Op, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> None:
        own, given = outputs[-1], self.given.values.get(key)
        if given is None or given.values.shape != own.shape:
            return
        chosen = given.values.to(own)
        if chosen.equal(own):
            return
        margin = floors.sign_flip_rtol(given.mode)
        if op in choices.RANKINGS:
            is_tie = _adopt_ranking(op, args, kwargs, outputs, chosen, margin)
        else:
            if op is choices.SAMPLING:
                chances = _chances(args[0], chosen)
                is_tie = (chances - given.probabilities.to(chances)).abs() <= margin * chances
                is_tie = is_tie.all(-1, keepdim=True)
            elif is_widespread(chosen, own):
                return
            elif op in choices.COMPARISONS:
                is_tie = _is_near_threshold(args[0], args[1], margin)
            else:
                # A value that FP32 holds as a whole number, such as a label, is no tie.
                is_tie = ((chosen.double() - own.double()).abs() == 1) & (args[0].frac() != 0)
            is_tie = is_tie & (chosen != own)
            own.copy_(chosen.where(is_tie, own))
        if self._first is None and is_tie.any():
            self._first = NearTie(usual_name(op_name(op)), self.state.site())

    def result(self) -> NearTie | None:
        return self._first


def _adopt_ranking(
    op: Op, args: Any, kwargs: Any, outputs: list[Tensor], chosen: Tensor, margin: float
) -> Tensor:
    """Adopts each row's indices if their scores are nearly as good. Returns which rows changed."""
    scores, dim = choices.ranked_scores(op, args, kwargs)
    shape = list(scores.shape)
    shape[dim] = -1
    own, chosen = outputs[-1].reshape(shape), chosen.reshape(shape)
    best, given = scores.gather(dim, own), scores.gather(dim, chosen)
    if op_name(op) == "topk":  # It need not sort its result.
        best, given = best.sort(dim).values, given.sort(dim).values
    regret = (best - given).abs().where(best != given, 0).amax(dim, keepdim=True)
    is_tie = regret <= margin * _typical(choices.centred(scores, dim), scores)
    indices = chosen.where(is_tie, own)
    has_changed = indices != own
    outputs[-1].copy_(indices.reshape(outputs[-1].shape))
    if len(outputs) > 1:
        outputs[0].copy_(scores.gather(dim, indices).reshape(outputs[0].shape))
    return has_changed


def _is_near_threshold(values: Tensor, threshold: Any, margin: float) -> Tensor:
    gaps = values - threshold
    return gaps.abs() <= margin * _typical(choices.centred(gaps.flatten(), 0), values)


def _typical(deviations: Tensor, values: Tensor) -> Tensor:
    """Returns how far apart the values typically are, or their size if they are too few to tell."""
    sizes = deviations if deviations.numel() >= FEW else values.nan_to_num(0, 0, 0)
    return sizes.square().mean().sqrt()


def is_widespread(chosen: Tensor, own: Tensor) -> bool:
    """Whether so much of a mask or of a rounding to integers differs that it cannot be chance.

    A mask that selects few values is judged by those, and not by the many that it leaves out.
    """
    total = own.numel()
    if own.dtype == torch.bool:
        selected = int(own.sum())
        total = max(min(selected, total - selected), total // FEW)
    return int((chosen != own).sum()) >= max(FEW / 2, floors.NOISE * total)


def _chances(weights: Tensor, samples: Tensor) -> Tensor:
    weights = weights.float()
    return weights.gather(-1, samples) / weights.sum(-1, keepdim=True)
