"""Searches for a run that convicts a few lines of an error which the limits allow.

The overflows that a run recorded, and the shadows, only suggest which lines to try. It is the run
with those lines in FP32 that the judge is given.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ampcheck.hooks.sites import Site
from ampcheck.judge import floors
from ampcheck.judge.compare import CURED
from ampcheck.judge.table import Row, RowKey
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.fp32_search import HALVED, fewest_in_fp32
from ampcheck.numerics.inspecting import analysis_of, steps_behind
from ampcheck.numerics.shadows.blame import Analysis, Blame
from ampcheck.run.observations import Kind
from ampcheck.run.plan import Fp32Region
from ampcheck.run.record import Run

Lines = tuple[Site, ...]
_FROM_A_FORWARD_PASS = (Kind.LOSS, Kind.GRADIENT, Kind.READ, Kind.OUTPUT)


@dataclass
class Trials:
    """The search for one question. Its two functions are those of the `Question`."""

    experiment: Experiment
    mixed: Run
    run_with: Callable[[Row, Iterable[Fp32Region], bool], Run]
    error_in: Callable[[Run, Row], float]

    def search(self, rows: list[Row]) -> dict[RowKey, Run]:
        """Returns a run that cures the worst of these rows, if there is one."""
        rows = [row for row in rows if row.kind in _FROM_A_FORWARD_PASS and row.floor]
        mode = self.mixed.plan.mode
        worst = _worst(rows, lambda row: min(row.floor, floors.per_tensor_rtol(mode)))
        if worst and (trial := self.without_overflows(worst)):
            return {worst.key: trial}
        # A smaller error may come from one layer's flipped ReLUs, which is not a fault.
        stretch = floors.sign_flip_rtol(mode) / floors.aggregate_rtol(mode)
        first_pass = [row for row in rows if row.is_at_equal_weights]
        worst = _worst(first_pass, lambda row: stretch * row.floor)
        if worst and (trial := self._without_an_ill_conditioned_op(worst)):
            return {worst.key: trial}
        return {}

    def without_overflows(self, row: Row) -> Run | None:
        """Finds an overflow that the code clamps, but that still changes a compared value."""
        steps = row.step + 1 if row.is_at_equal_weights else self.mixed.steps

        def trial(kept: Lines) -> Run:
            return self.run_with(row, kept, True) if kept else self.mixed

        def suspects(kept: Lines) -> list[Site]:
            events = (event for rank in trial(kept).ranks for event in rank.overflows)
            return [event.site.plain for event in events if event.step < steps]

        def cures(kept: Lines) -> bool:
            return self.error_in(trial(kept), row) <= CURED * row.error

        lines = fewest_in_fp32(suspects, cures)
        return trial(lines) if lines else None

    def _without_an_ill_conditioned_op(self, row: Row) -> Run | None:
        """Finds a few lines of one module whose error is nearly all of the row's."""

        def trial(kept: Lines) -> Run:
            return self.run_with(row, kept, False) if kept else self.mixed

        def suspects(kept: Lines) -> list[Site]:
            if trial(kept).is_broken:
                return []
            analysis = analysis_of(
                self.experiment, trial(kept), steps_behind(row), row.subject.rank
            )
            blame = likeliest_blame(analysis, row)
            if blame is None or any(line.module != blame.site.plain.module for line in kept):
                return []
            # Most suspects are just where rounding has added up. One run with the whole module in
            # FP32 rules those out, without the cost of shadows.
            module = (Site(module=blame.site.module),)
            if blame.site.module and self.error_in(trial(module), row) > HALVED * row.error:
                return []
            return [blame.site.plain]

        def cures(kept: Lines) -> bool:
            return self.error_in(trial(kept), row) <= min(row.floor, CURED * row.error)

        lines = fewest_in_fp32(suspects, cures)
        return trial(lines) if lines else None


def _worst(rows: list[Row], threshold: Callable[[Row], float]) -> Row | None:
    """Returns the row whose error is furthest above its threshold, if any is above it."""
    above = [row for row in rows if row.error > threshold(row)]
    return max(above, key=lambda row: row.error / threshold(row), default=None)


def likeliest_blame(analysis: Analysis, row: Row) -> Blame | None:
    """Returns the op that the shadows hold most responsible for the row's error."""
    label, others = row.subject.label, list(analysis.gradients.values())
    own = analysis.values.get(label) or analysis.gradients.get(str(label))
    commonest = max(others, key=others.count, default=None)
    return analysis.decision or own or analysis.loss or commonest
