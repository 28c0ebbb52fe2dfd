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
from ampcheck.hooks.ops import Op, in_backward, mutates, op_name, outputs_of, pass_on, tensors_in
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
    inputs: tuple[Tensor, ...] = ()
    """For a library's own op, whose margins are unknown, the values from which it chose."""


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
        is_known = not is_derivative and choices.is_choice(op, args, kwargs)
        inputs = args
        if is_known and mutates(op):
            with unobserved():
                inputs = (args[0].clone(), *args[1:])
        result = pass_on(op, args, kwargs)
        if not (is_known or (not is_derivative and _is_a_librarys_choice(op, args, result))):
            return result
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
        scores = [] if op.namespace == "aten" else _floating(args)
        self._bytes += sum(tensor.nbytes for tensor in (chosen, *scores))
        chances = _chances(args[0], chosen).cpu() if op is choices.SAMPLING else None
        values = chosen.to("cpu", copy=True)
        inputs = tuple(tensor.to("cpu", copy=True) for tensor in scores)
        self._recorded.values[key] = Choice(values, self.state.plan.mode, chances, inputs)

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
        if given is None or (chosen := given.values.to(own)).equal(own):
            return
        margin = floors.sign_flip_rtol(given.mode)
        if op.namespace != "aten":
            if is_adopted := _are_alike(_floating(args), given.inputs, margin):
                own.resize_(chosen.shape).copy_(chosen)
        elif chosen.shape != own.shape:
            return
        elif op in choices.RANKINGS:
            is_adopted = _adopt_ranking(op, args, kwargs, outputs, chosen, margin)
        else:
            is_tie = _ties(op, args, own, given, margin) & (chosen != own)
            own.copy_(chosen.where(is_tie, own))
            is_adopted = bool(is_tie.any())
        if is_adopted and self._first is None:
            self._first = NearTie(usual_name(op_name(op)), self.state.site())

    def result(self) -> NearTie | None:
        return self._first


def _is_a_librarys_choice(op: Op, args: tuple[Any, ...], result: Any) -> bool:
    """Whether a custom op has turned floating-point values into indices, as `nms` does."""
    is_indices = isinstance(result, Tensor) and result.dtype == torch.int64
    return op.namespace != "aten" and is_indices and any(t is args[0] for t in _floating(args))


def _floating(args: tuple[Any, ...]) -> list[Tensor]:
    return [t for t in tensors_in(args) if t.is_floating_point() and choices.has_plain_values(t)]


def _are_alike(own: list[Tensor], given: tuple[Tensor, ...], margin: float) -> bool:
    """Whether the mixed run chose from nearly the same values, so that only ties can differ."""
    if [tensor.shape for tensor in own] != [tensor.shape for tensor in given]:
        return False
    for exact, rounded in zip(own, given, strict=True):
        error = (rounded.to(exact) - exact).square().mean().sqrt()
        if not error <= margin * _typical(choices.centred(exact.flatten(), 0), exact):
            return False
    return True


def _ties(op: Op, args: Any, own: Tensor, given: Choice, margin: float) -> Tensor:
    """Returns where a sample, a comparison or a rounding could as well have gone the given way."""
    chosen = given.values.to(own)
    if given.probabilities is not None:
        chances = _chances(args[0], chosen)
        is_as_likely = (chances - given.probabilities.to(chances)).abs() <= margin * chances
        return is_as_likely.all(-1, keepdim=True)
    # Whole numbers, such as labels and positions, are exact in FP32 and so never nearly tied.
    is_exact = not any(tensor.frac().any() for tensor in _floating(args))
    if is_exact or is_widespread(chosen, own):
        return torch.zeros_like(own, dtype=torch.bool)
    if op in choices.COMPARISONS:
        gaps: Tensor = args[0] - args[1]
        return gaps.abs() <= margin * _typical(choices.centred(gaps.flatten(), 0), args[0])
    is_fraction: Tensor = args[0].frac() != 0
    return is_fraction & ((chosen.double() - own.double()).abs() == 1)


def _adopt_ranking(
    op: Op, args: Any, kwargs: Any, outputs: list[Tensor], chosen: Tensor, margin: float
) -> bool:
    """Adopts each row's indices if their scores are nearly as good. Returns whether any changed."""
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
    has_changed = not indices.equal(own)
    outputs[-1].copy_(indices.reshape(outputs[-1].shape))
    if len(outputs) > 1:
        outputs[0].copy_(scores.gather(dim, indices).reshape(outputs[0].shape))
    return has_changed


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
