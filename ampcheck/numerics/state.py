"""Measures the errors of the state after the last step: weights, buffers, moments and variables."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from ampcheck.hardware.modes import FLOAT16
from ampcheck.hooks.sketch import norm
from ampcheck.numerics import floors
from ampcheck.numerics.comparison import Comparison, Deviation, Errors, Subject
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.measure import Aspect, Measure
from ampcheck.numerics.reads import is_rounding_error
from ampcheck.run.distances import (
    WHOLE,
    joint_error,
    joint_norm,
    learning_parameters,
    relative,
    true_movement,
    without_true_gradient,
)
from ampcheck.run.observations import FEW, Kind
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import percent


def state_measures(experiment: Experiment) -> Iterator[Measure]:
    """Yields the measures of the final state, starting with stalled tensors and the weights."""
    state = _State(experiment)
    yield state.stalls()
    yield from state.weights()
    yield state.buffers()
    yield from state.lost_decays()
    yield state.variables()


def changed_elements(reference: Run, name: str) -> Tensor:
    """Returns a boolean mask of the elements of a variable that the FP32 run wrote.

    The other elements may never have been initialised. Large negative mask values are left out,
    because they depend on the dtype.
    """
    start, end = reference.start[name], reference.end[name]
    written = start != end if start.shape == end.shape else end == end
    return written & end.isfinite() & (end > -FLOAT16.largest / 2)


def weight_of(moment: str) -> str:
    """Returns the weight's name from a moment's name, which ends in "of <weight>"."""
    return moment.partition(" of ")[2]


def described(name: str) -> str:
    """Returns what a message calls a tensor of the state."""
    if name == WHOLE:
        return "the weights"
    if weight := weight_of(name):
        return f"the optimizer state `{name.removesuffix(f' of {weight}')}` of {weight}"
    return name


class _State:
    """Builds the measures of one experiment's state."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.mode = experiment, experiment.target.mode
        self.comparison = experiment.comparison.over_the_same_steps
        self.mixed, self.reference = self.comparison.mixed, self.comparison.reference
        self.learning = [n for n in learning_parameters(self.reference) if n in self.mixed.sizes]
        self.moving = [
            Subject(name, rank=rank)
            for rank, (run, expected) in enumerate(self._beside_reference(self.mixed))
            for name, moved in expected.movement.items()
            # The ranks share their weights, so only their other state needs comparing on each.
            if (rank == 0 or expected.state[name].role == "other")
            and name in run.movement
            and run.movement[name].shape == moved.shape
            and norm(moved) > 0
        ]

    def _beside_reference(self, run: Run) -> list[tuple[Run, Run]]:
        return list(zip(run.ranks, self.reference.ranks, strict=True))

    def _measure(
        self,
        errors: Callable[[Run], Errors],
        limits: Errors,
        seen: str,
        aspect: Aspect = "error",
    ) -> Measure:
        """Builds a measure. `seen` describes what a tensor did, with {} in place of its error."""

        def describe(part: Deviation) -> tuple[int, str]:
            step, did = self.mixed.steps - 1, seen.format(percent(part.seen))
            limit = f". The limit is {percent(part.allowed)}" if "{}" in seen else ""
            return step, f"After step {step}, {described(part.subject.name)} {did}{limit}."

        return Measure(
            experiment=self.experiment,
            comparison=self.comparison,
            kind=Kind.STATE,
            aspect=aspect,
            errors=errors,
            floors=limits,
            describe=describe,
        )

    def weights(self) -> Iterator[Measure]:
        """Measures how far all the weights moved together, and in which direction.

        A single weight is too noisy for this, and its gradient is compared anyway.
        """
        expected, names = true_movement(self.reference, self.reference), self.learning
        whole = Subject(WHOLE)

        def distance(run: Run) -> Errors:
            seen = joint_norm(true_movement(run, self.reference), names)
            wanted = joint_norm(expected, names)
            return {whole: relative(abs(seen - wanted), max(seen, wanted))}

        def path(run: Run) -> Errors:
            return {whole: joint_error(true_movement(run, self.reference), expected, names)}

        moved = "have moved {} more or less than in FP32"
        yield self._measure(distance, {whole: floors.NOISE}, moved)
        changed = "have changed differently than in FP32, by {} of their total change"
        yield self._measure(path, {whole: floors.of_flipped_signs(self.mode)}, changed)

    def stalls(self) -> Measure:
        """Measures how much less each tensor has moved than in FP32.

        A slow moving average that is stuck is still close to FP32's after a few steps, but will be
        far from it later.
        """
        limits = {each: floor for each in self.moving if (floor := self._stall_floor(each))}
        wanted = [true_movement(each, each) for each in self.reference.ranks]

        def errors(run: Run) -> Errors:
            moved = [true_movement(*pair) for pair in self._beside_reference(run)]
            lengths = {
                each: (norm(moved[each.rank][each.name]), norm(wanted[each.rank][each.name]))
                for each in limits
                if each.name in moved[each.rank]
            }
            return {each: relative(max(b - a, 0.0), b) for each, (a, b) in lengths.items()}

        return self._measure(errors, limits, "has moved {} less than in FP32", "stall")

    def _stall_floor(self, subject: Subject) -> float | None:
        """Returns the tensor's floor for `stalls`, or None if it is allowed to move less.

        A tensor that is recomputed in every step is an example.
        """
        run, name = self.mixed.ranks[subject.rank], subject.name
        stored = run.state[name]
        if stored.role == "moment" or name in self.reference.peak_gradients:
            weight = weight_of(name) if stored.role == "moment" else name
            is_judged = weight in self.learning and self.reference.sizes[weight] >= FEW
            return floors.MOST if is_judged and not self._has_remainder(subject) else None
        if stored.rounding:
            return None if self._has_remainder(subject) else floors.NOISE
        # BatchNorm's kernel updates its statistics without declaring that it writes them.
        return floors.MOST if stored.is_the_models and stored.is_16_bit else None

    def _has_remainder(self, subject: Subject) -> bool:
        """Whether the tensor seems to use Kahan summation.

        That keeps the part of an update that was rounded away in a second tensor, and adds it
        later.
        """
        run, reference = self._beside_reference(self.mixed)[subject.rank]
        if not run.state[subject.name].is_16_bit:
            return False
        return any(
            stored.size == run.state[subject.name].size
            and stored.is_16_bit
            and not stored.is_the_models
            and name in run.end
            and name in reference.end
            and is_rounding_error(norm(run.end[name]), norm(reference.end[name]))
            for name, stored in run.state.items()
        )

    def buffers(self) -> Measure:
        """Measures the error of each buffer that changes during training."""
        reference, expected = self.reference, self.reference.movement
        names = [each.name for each in self.moving if each.name in reference.buffers]
        sizes = {name: max(norm(expected[name]), norm(reference.end[name])) for name in names}
        # Under Adam, a bias with no true gradient drifts, and the running mean after it follows.
        wander = max(
            (
                norm(self.mixed.movement[name] - expected[name]) / reference.sizes[name] ** 0.5
                for name in without_true_gradient(reference) & self.mixed.movement.keys()
            ),
            default=0.0,
        )

        def errors(run: Run) -> Errors:
            apart = {name: run.movement.get(name, 0) - expected[name] for name in names}
            return {Subject(name): norm(apart[name]) / sizes[name] for name in names}

        least = floors.of_the_worst(self.mode)
        limits = {
            Subject(name): least + 2 * wander * reference.sizes[name] ** 0.5 / sizes[name]
            for name in names
        }
        return self._measure(errors, limits, "differs from FP32's by {}")

    def variables(self) -> Measure:
        """Measures the final values of the tensors that the user's code keeps outside the model.

        reads.py handles single numbers.
        """
        limits: dict[Subject, float] = {}
        elements: dict[Subject, Tensor] = {}
        for each in self.moving:
            run, reference = self._beside_reference(self.mixed)[each.rank]
            stored, written = run.state[each.name], changed_elements(reference, each.name)
            sizes = (norm(one.end[each.name][written]) for one in (run, reference))
            is_judged = stored.role == "other" and (stored.rounding or written.sum() >= FEW)
            if is_judged and not is_rounding_error(*sizes):
                floor = floors.BIAS if stored.rounding else floors.NOISE
                limits[each] = max(floor, self.experiment.settings.loss_tolerance or 0.0)
                elements[each] = written

        def errors(run: Run) -> Errors:
            found = {}
            for each, written in elements.items():
                seen = run.ranks[each.rank].end.get(each.name)
                expected = self.reference.ranks[each.rank].end[each.name]
                if seen is not None and seen.shape == expected.shape:
                    is_compared = written & seen.isfinite()  # `runs` judges the others.
                    seen, expected = seen[is_compared], expected[is_compared]
                    found[each] = relative(norm(seen - expected), max(norm(seen), norm(expected)))
            return found

        measure = self._measure(errors, limits, "differs from FP32's by {}")
        return replace(measure, noise=errors)

    def lost_decays(self) -> Iterator[Measure]:
        """Detects a decay that is rounded away.

        It would take thousands of steps to show as an error, so it is looked for directly.
        """

        def by_its_factor(run: Run) -> Errors:
            state = (
                (Subject(name, rank=rank), stored.rounding)
                for rank, own in enumerate(run.ranks)
                for name, stored in own.state.items()
            )
            return {subject: 1.0 for subject, rounding in state if rounding and rounding.lost_decay}

        limits = dict.fromkeys(by_its_factor(self.mixed), floors.MOST)
        yield self._measure(by_its_factor, limits, "has not decayed as it does in FP32", "decay")
        yield from self._with_zero_gradients()

    def _with_zero_gradients(self) -> Iterator[Measure]:
        """Detects a moment that does not decay, by running one update with zero gradients.

        With no gradient a moment only decays, so it stays unchanged if the decay is rounded away.
        """
        run = self.mixed
        names = [
            name
            for name, stored in run.state.items()
            if stored.role == "moment" and stored.is_16_bit and self._stall_floor(Subject(name))
        ]
        steps = sorted({update.step for update in run.updates if update.taken})
        # Stochastic rounding leaves most values unchanged, but is correct on average.
        if not names or len(steps) < 2 or SiteKind.RANDOM_IN_UPDATE in run.sites:
            return
        plan = replace(run.plan, steps=steps[1] + 1, zero_gradients_at=steps[1], watch_ranges=False)
        probe = Comparison(self.comparison.runner, self.comparison.profile, plan)
        if probe.mixed.is_broken or probe.reference.is_broken:
            return

        def stuck(run: Run) -> set[str]:
            return {name for update in run.updates if update.taken for name in update.unchanged}

        def errors(run: Run) -> Errors:
            wrongly = stuck(run) - stuck(probe.reference)
            return {Subject(n): float(n in wrongly and norm(run.end[n]) > 0) for n in names}

        limits = dict.fromkeys(map(Subject, names), floors.MOST)
        seen = "does not change when its gradient is zero, although it decays in FP32"
        yield replace(self._measure(errors, limits, seen, "decay"), comparison=probe)
