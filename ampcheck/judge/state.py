"""Measures the errors of the state after the last step: weights, buffers, moments and variables."""

from collections import defaultdict
from collections.abc import Iterator
from math import hypot

from torch import Tensor

from ampcheck.hardware.modes import BFLOAT16, FLOAT16
from ampcheck.hooks.sketch import Sketches, norm
from ampcheck.judge import floors
from ampcheck.judge.table import Row, Subject, Test
from ampcheck.run.distances import (
    WHOLE,
    differences,
    joint_norm,
    learning_parameters,
    relative,
    true_movement,
    without_true_gradient,
)
from ampcheck.run.observations import FEW, Kind
from ampcheck.run.record import Run, StateTensor
from ampcheck.text import percent


def state_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Yields the rows of stalled tensors, then of the weights, the buffers and lost decays."""
    learning = [name for name in learning_parameters(reference) if name in mixed.sizes]
    for rank in range(len(reference.ranks)):
        yield from _stalls(run.ranks[rank], reference.ranks[rank], mixed, rank, set(learning))
    yield from _weights(run, reference, mixed, learning)
    yield from _buffers(run, reference, mixed)
    for rank, own in enumerate(run.ranks):
        for name, stored in own.state.items():
            # It would take thousands of steps to show as an error, so the op's factor is judged.
            if stored.rounding and stored.rounding.lost_decay:
                yield Row(
                    kind=Kind.VARIABLE if stored.role == "other" else Kind.STATE,
                    subject=Subject(name, rank=rank),
                    test=Test.EVENT,
                    error=1.0,
                    floor=floors.HALF_LOST,
                    step=mixed.steps - 1,
                    seen=f"{_opening(mixed, name)} has not decayed as it does in FP32.",
                    is_final=True,
                )


def changed_elements(reference: Run, name: str) -> Tensor:
    """Returns a boolean mask of the elements of a variable that the FP32 run wrote.

    The other elements may never have been initialised. Large negative mask values are left out,
    because they depend on the dtype.
    """
    start, end = reference.start[name], reference.end[name]
    written = start != end if start.shape == end.shape else end == end
    return written & end.isfinite() & (end > -FLOAT16.largest / 2)


def described(run: Run, name: str) -> str:
    """Returns what a message calls a tensor of the state."""
    if name == WHOLE:
        return "the weights"
    if (stored := run.state.get(name)) and stored.weight:
        return f"the optimizer state `{stored.key}` of {stored.weight}"
    return name


def _opening(mixed: Run, name: str) -> str:
    return f"After step {mixed.steps - 1}, {described(mixed, name)}"


def _row(mixed: Run, subject: Subject, test: Test, error: float, floor: float, did: str) -> Row:
    """`did` describes what the tensor did, with {} in place of its error."""
    stored = mixed.ranks[subject.rank].state.get(subject.name)
    is_aside = stored is not None and stored.role == "other" and not stored.is_trained
    return Row(
        kind=Kind.VARIABLE if is_aside else Kind.STATE,
        subject=subject,
        test=test,
        error=error,
        floor=floor,
        step=mixed.steps - 1,
        seen=f"{_opening(mixed, subject.name)} {did.format(percent(error))}",
        is_detail=subject.name == WHOLE,
    )


def _moving(run: Run, reference: Run) -> list[str]:
    """Returns the tensors that change in the reference, and that the run has too."""
    return [
        name
        for name, moved in reference.movement.items()
        if name in run.movement and run.movement[name].shape == moved.shape and norm(moved) > 0
    ]


def _stalls(run: Run, reference: Run, mixed: Run, rank: int, learning: set[str]) -> Iterator[Row]:
    """Measures how much less each tensor has moved than in FP32.

    A slow moving average that is stuck is still close to FP32's after a few steps, but will be far
    from it later. A tensor that is recomputed in every step is allowed to move less.
    """
    own = mixed.ranks[rank]
    moved, wanted = true_movement(run, reference), true_movement(reference, reference)
    remainders = _remainders(run, reference)
    for name in _moving(run, reference):
        stored = own.state.get(name)
        # The ranks share their weights, so only their other state needs comparing on each.
        if stored is None or (rank > 0 and stored.role != "other"):
            continue
        if stored.weight or name in reference.peak_gradients:
            weight = stored.weight or name
            if weight not in learning or reference.sizes[weight] < FEW:
                continue
            floor = floors.HALF_LOST
        elif stored.rounding:
            floor = floors.NOISE
        elif stored.is_the_models and stored.is_16_bit:
            floor = floors.HALF_LOST  # BatchNorm's kernel does not declare that it writes these.
        else:
            continue
        length, expected = _length(run, moved, name), _length(reference, wanted, name)
        if stored.is_16_bit:
            length += remainders[stored.size]
        error = relative(max(expected - length, 0.0), expected)
        did = "has moved {} less than in FP32"
        yield _row(mixed, Subject(name, rank=rank), Test.STALL, error, floor, did)


def _length(run: Run, values: Sketches, name: str) -> float:
    """Returns the norm of a whole tensor, of which a variable has only a sample."""
    stored = run.state[name]
    sampled = stored.size / len(values[name]) if stored.role == "other" else 1.0
    return float(norm(values[name]) * sampled**0.5)


def _remainders(run: Run, reference: Run) -> dict[int, float]:
    """Returns the most movement that Kahan summation can be holding back, by the tensors' size.

    It keeps the part of an update that was rounded away in a second 16-bit tensor, and adds that
    later.
    """
    largest: dict[int, float] = defaultdict(float)
    for name, stored in run.state.items():
        if _is_a_remainder(run, reference, name):
            largest[stored.size] = max(largest[stored.size], _length(run, run.end, name))
    return largest


def _is_a_remainder(run: Run, reference: Run, name: str) -> bool:
    """Whether a 16-bit tensor is nearly zero in FP32, or is a moment that FP32 does without."""
    stored = run.state[name]
    if not stored.is_16_bit or stored.is_the_models or name not in run.end:
        return False
    if name not in reference.end:
        return stored.role == "moment"
    return _length(run, run.end, name) > FEW * _length(reference, reference.end, name)


def _weights(run: Run, reference: Run, mixed: Run, names: list[str]) -> Iterator[Row]:
    """Measures how far all the weights moved together, and in which direction.

    A single weight is too noisy for this, and its gradient is compared anyway.
    """
    moved, wanted = true_movement(run, reference), true_movement(reference, reference)
    names = [name for name in names if name in moved]
    length, expected = joint_norm(moved, names), joint_norm(wanted, names)
    rounded = [name for name in names if run.state[name].is_16_bit]
    remainders = _remainders(run, reference)
    held_back = hypot(*(remainders[run.state[name].size] for name in rounded))
    noise = hypot(*(_storage_noise(run, name, norm(wanted[name])) for name in rounded))
    apart = max(expected - length - held_back, length - expected - noise, 0.0)
    error = relative(apart, max(length, expected))
    did = "have moved {} more or less than in FP32"
    yield _row(mixed, Subject(WHOLE), Test.BIAS, error, floors.NOISE, did)
    apart = joint_norm(differences(moved, wanted, names), names)
    error, floor = (
        relative(max(apart - noise, 0.0), expected),
        floors.sign_flip_rtol(mixed.plan.mode),
    )
    did = "have changed differently than in FP32, by {} of their total change"
    yield _row(mixed, Subject(WHOLE), Test.ERROR, error, floor, did)


def _storage_noise(run: Run, name: str, movement: float) -> float:
    """Returns how far a 16-bit weight may be from its FP32 path although no update is lost.

    Stochastic rounding adds a variance of up to the spacing times each update. The factor allows
    for updates that cancel. What Kahan summation holds back is less than that.
    """
    spacing = (FLOAT16 if run.state[name].dtype == "float16" else BFLOAT16).epsilon
    return float(2 * (spacing * norm(run.start[name]) * movement) ** 0.5)


def _buffers(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Measures the error of each buffer that changes during training."""
    expected = reference.movement
    # Under Adam, a bias with no true gradient drifts, and the running mean after it follows.
    wander = max(
        (
            norm(mixed.movement[name] - expected[name]) / reference.sizes[name] ** 0.5
            for name in without_true_gradient(reference) & mixed.movement.keys() & expected.keys()
        ),
        default=0.0,
    )
    for name in _moving(run, reference):
        if name in reference.buffers:
            size = max(norm(expected[name]), norm(reference.end[name]))
            error = norm(run.movement[name] - expected[name]) / size
            floor = floors.per_tensor_rtol(mixed.plan.mode)
            floor += 2 * wander * reference.sizes[name] ** 0.5 / size
            yield _row(mixed, Subject(name), Test.ERROR, error, floor, "differs from FP32's by {}")


def variable_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Measures the final values of the tensors that the user's code keeps outside the model.

    A single number is compared where it is read, unless it is summed in 16 bits.
    """
    for rank, own in enumerate(mixed.ranks):
        seen, expected = run.ranks[rank], reference.ranks[rank]
        for name in _moving(seen, expected):
            stored = own.state.get(name)
            if stored is None or stored.role != "other":
                continue
            is_compared = changed_elements(expected, name)
            if not stored.rounding and is_compared.sum() < FEW:
                continue
            is_compared &= seen.end[name].isfinite()  # failures.py judges the others.
            values, wanted = seen.end[name][is_compared], expected.end[name][is_compared]
            inherited = _inherited(seen, expected, stored, len(values))
            if mixed.plan.late and not stored.rounding:  # No control covers the steps before.
                inherited += norm((seen.start[name] - expected.start[name])[is_compared])
            apart = max(norm(values - wanted) - inherited, 0)
            error = relative(apart, max(norm(values), norm(wanted)))
            floor = floors.BIAS if stored.rounding else floors.NOISE
            subject = Subject(name, rank=rank)
            yield _row(mixed, subject, Test.ERROR, error, floor, "differs from FP32's by {}")
        for name, stored in own.state.items():
            if stored.rounding and name in own.end and name not in expected.end:
                why_not = "the FP32 run has no such tensor"
                yield Row(kind=Kind.VARIABLE, subject=Subject(name, rank=rank), why_not=why_not)
    if mixed.unkept_variables:
        subject = Subject(f"{mixed.unkept_variables:,} tensors in your variables")
        yield Row(kind=Kind.VARIABLE, subject=subject, why_not="there are too many to keep")


def _inherited(run: Run, reference: Run, average: StateTensor, sampled: int) -> float:
    """Returns the error that a sample of an average has from its weight, which is judged itself.

    Adam moves a weight with no true gradient on rounding noise alone, and its average follows.
    """
    name = average.averages
    if name is None or name not in run.movement or name not in reference.movement:
        return 0.0
    apart = norm(run.movement[name] - reference.movement[name])
    return float(apart * (sampled / average.size) ** 0.5)


def decay_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Measures how much less the 16-bit moments shrink than FP32's, in an update with no gradient.

    With no gradient a moment only decays, so it stays as it is if the decay is rounded away.
    Stochastic rounding leaves most elements unchanged too, but is right on average. So all moments
    of one kind, such as Adam's `exp_avg_sq`, are taken together.
    """
    if run.is_broken or reference.is_broken:
        subject = Subject("the decay of the optimizer's state")
        yield Row(kind=Kind.DECAY, subject=subject, why_not="an update with no gradient fails")
        return
    seen, expected = run.of_kind(Kind.DECAY), reference.of_kind(Kind.DECAY)
    kinds = defaultdict(list)
    for key in sorted(seen.keys() & expected.keys(), key=lambda key: key.name):
        stored = mixed.state.get(key.name)
        if stored and stored.is_16_bit and not _is_a_remainder(mixed, reference, key.name):
            kinds[stored.key].append((stored.size, key))
    for moments in kinds.values():
        wanted = sum(size * float(expected[key].values) for size, key in moments)
        shrunk = sum(size * float(seen[key].values) for size, key in moments)
        if wanted > 0 and sum(size for size, _ in moments) >= FEW:
            name = max(moments, key=lambda moment: moment[0])[1].name
            error = min(max(1 - shrunk / wanted, 0.0), 1.0)
            yield Row(
                kind=Kind.DECAY,
                subject=Subject(name),
                test=Test.STALL,
                error=error,
                floor=floors.HALF_LOST,
                step=mixed.steps - 1,
                seen=f"When its gradient is zero, {described(mixed, name)} decays "
                f"{percent(error)} less than in FP32",
            )
