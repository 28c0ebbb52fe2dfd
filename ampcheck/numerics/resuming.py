"""Starts a script again on the files that its trial wrote, and finds what did not carry over.

The mode's resumed run and FP32's both start from the mode's checkpoint, so they are compared like
any other pair of runs.
"""

from dataclasses import replace

from ampcheck.judge import floors
from ampcheck.numerics.experiment import Experiment
from ampcheck.run.distances import joint_error
from ampcheck.run.observations import Key, Kind
from ampcheck.run.record import Run, SiteKind


def restarted(experiment: Experiment) -> Experiment | None:
    """The same script on the files of its first run. None if that wrote no checkpoint."""
    if experiment.resumes is not None or experiment.mixed.snapshot is None:
        return None
    return replace(experiment, resumes=experiment.mixed.plan)


def resumed(experiment: Experiment) -> Experiment | None:
    """As `restarted`, if the script then reads its checkpoint and goes on from it."""
    again = restarted(experiment)
    if again is None or SiteKind.CHECKPOINT_READ not in again.mixed.sites:
        return None
    if again.mixed.sizes and not _has_trained_weights(again.mixed, experiment.mixed):
        return None  # It has read something else, such as its own log.
    return again if again.mixed.steps or again.mixed.is_broken else None


def _has_trained_weights(again: Run, first: Run) -> bool:
    names = [
        name
        for name in first.movement.keys() & first.peak_gradients.keys() & again.start.keys()
        if again.start[name].shape == first.end[name].shape
    ]
    if not joint_error(again.start, first.start, names):
        return False
    # A checkpoint may round the weights by more than a few steps have moved them.
    allowed = max(joint_error(first.start, first.end, names), floors.BIAS)
    return joint_error(again.start, first.end, names) < allowed


def changed_dtypes(again: Run, first: Run) -> list[str]:
    """The weights, buffers and moments that have another dtype after resuming."""
    shared = (name for name in first.state if name in again.state)
    lasting = (name for name in shared if first.state[name].role != "other")
    return [name for name in lasting if again.state[name].dtype != first.state[name].dtype]


def has_lost_its_moments(again: Run, first: Run) -> bool:
    """Whether the optimizers start from a state that they never had after an update."""
    loaded = again.observed[Key(Kind.MOMENTS, step=0)].values
    for key, earlier in first.of_kind(Kind.MOMENTS).items():
        if key.step and earlier.values.shape == loaded.shape:
            is_off = (loaded - earlier.values).abs() > floors.BIAS * earlier.values.abs()
            if is_off.sum() <= floors.NOISE * len(loaded):
                return False
    return True


def forgotten_scale(experiment: Experiment) -> float | None:
    """The loss scale at which a resumed run starts, if that is not the one that was saved.

    A scale that is still at its default would look as if it had been restored. So the first run is
    made again from a scale that no power of two can reach.
    """
    first = experiment.mixed
    lowest = min((update.scale for update in first.updates if update.scaler is not None), default=0)
    if not lowest or first.scalers[0].is_static:
        return None
    marked = experiment.run(replace(first.plan, initial_scale=0.75 * lowest), "run to be resumed")
    again = replace(experiment, resumes=marked.plan)
    if marked.snapshot is None or SiteKind.CHECKPOINT_READ not in again.mixed.sites:
        return None
    had = {change.after for change in marked.scale_changes} | {u.scale for u in marked.updates}
    updates = again.comparison.attempts[0].first_updates
    return next((u.scale for u in updates if u.scaler is not None and u.scale not in had), None)
