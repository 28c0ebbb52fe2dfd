"""Judges saved passes in a replay: whether the fault is there, and what cures it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, cast

from torch import Tensor, nn

from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.repair import outermost, widen
from ampcheck.diagnosis.wording import explain_blame
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.judge.table import Status
from ampcheck.numerics.fp32_search import fewest_in_fp32
from ampcheck.numerics.shadows.shadow import Shadows
from ampcheck.recorder.agreement import compare_with_fp32, has_spike
from ampcheck.recorder.draws import GivenDraws
from ampcheck.recorder.examples import ExampleLosses
from ampcheck.recorder.inspection import Look
from ampcheck.recorder.investigation import headline
from ampcheck.recorder.player import Player
from ampcheck.recorder.ranges import Ranges
from ampcheck.recorder.spikes import Spike
from ampcheck.recorder.tape import CannotRepeat, Pass
from ampcheck.run.observations import Kind
from ampcheck.run.plan import Submodule
from ampcheck.text import number
from ampcheck.verdict import Finding

_ROUNDS = 100
"""A deep model may need one round of the search for each layer."""


class Seen(NamedTuple):
    """What one trial showed."""

    finding: Finding | None = None
    """The fault, if it is there."""
    is_in_forward: bool = False
    """Whether that fault is in a model's forward pass, so that no change of the loss cures it."""
    in_fp32_too: str | None = None
    """For a spike that FP32 has too, sentences that say so."""
    value: float | None = None
    """For a spike, the loss or the gradient norm in the job's precision."""
    mode: Mode | None = None
    is_hidden: bool = False
    """Whether the finding is that the recorded symptom is gone, and the result is still wrong."""
    doubt: str | None = None
    """With no finding, why the result may still not be right, as a clause."""


@dataclass(kw_only=True)
class Trial:
    """Plays the passes of one incident."""

    player: Player
    passes: list[Pass]
    step: int
    recorded: Finding
    profile: Profile
    backward: bool
    draws: list[Tensor]
    spike: Spike | None = None
    loss_weight: float = 1.0

    def run(self, player: Player | None = None) -> Seen:
        player = self._with_draws(player or self.player)
        seen = self._of_a_spike(player, self.spike) if self.spike else self._of_a_nan(player)
        if seen.finding or seen.in_fp32_too:
            return seen
        return self._verify(player)._replace(value=seen.value)

    def _verify(self, player: Player) -> Seen:
        """The symptom is gone. This checks that the faulty module ran, and that it is right."""
        played = player.play(self.passes, look := Look(self.step), backward=False)
        if (module := self.recorded.module) and module not in played.called:
            return Seen(doubt=f"the faulty module `{module}` no longer runs")
        has_losses = all(each.slot is not None for each in self.passes)
        try:
            ruling = compare_with_fp32(player, self.passes, look.mode)
            norm = replace(player, in_fp32=True).play(self.passes, None, has_losses).gradient_norm
        except Exception as error:
            return Seen(doubt=f"its code does not run in FP32 for comparison ({headline(error)})")
        if ruling.faults:
            row = ruling.faults[0]
            told = row.reason.replace("At step 0", f"At step {self.step}")
            seen = self._blame_rounding(player, told)
            return seen._replace(is_hidden=True, is_in_forward=row.kind is Kind.OUTPUT)
        # Where FP32 has the same fault, a guard hides it alike in both. Backward still shows it.
        if not math.isfinite(norm):
            seen = replace(self, backward=True)._of_a_nan(player)
            if seen.finding:
                return seen._replace(is_hidden=True)
        for row in ruling.not_compared:
            if row.status is Status.NOT_COMPARED and not row.is_detail:
                return Seen(doubt=f"{row.subject} cannot be compared with FP32: {row.why_not}")
        return Seen(mode=look.mode)

    def is_not_finite(self) -> bool:
        self._with_draws(self.player).play(self.passes, look := Look(self.step), self.backward)
        return look.has_failed

    def _with_draws(self, player: Player) -> Player:
        return replace(player, modes=lambda: [GivenDraws(self.draws), *player.modes()])

    def _of_a_nan(self, player: Player) -> Seen:
        def play(look: Look) -> None:
            player.play(self.passes, look, self.backward)

        play(look := Look(self.step))
        if not look.has_failed:
            return Seen(mode=look.mode)
        if look.origin is None:  # A NaN that no op explains is still the fault.
            return Seen(self.recorded, mode=look.mode)
        found = look.explain(self.profile, play)
        is_in_forward = look.failed_in_forward and look.origin.site.module is not None
        return Seen(found, is_in_forward, mode=look.mode)

    def _of_a_spike(self, player: Player, spike: Spike) -> Seen:
        def value_of(each: Player) -> float:
            played = each.play(self.passes, None, self.backward)
            return self.loss_weight * (played.gradient_norm if self.backward else played.loss)

        if not has_spike(spike, value := value_of(player)):
            return Seen(value=value)
        examples = ExampleLosses(self.passes)
        exact = value_of(replace(player, in_fp32=True, modes=lambda: [*player.modes(), examples]))
        told = (
            f"From the same weights and batch, the {spike.what} is {number(value)} in the job's "
            f"precision and {number(exact)} in FP32, where it is usually {number(spike.usual)}."
        )
        if has_spike(replace(spike, value=min(value, spike.value)), exact):
            return Seen(in_fp32_too=f"{told} {examples.describe()}".rstrip(), value=value)
        return self._blame_rounding(player, told)._replace(value=value)

    def _blame_rounding(self, player: Player, told: str) -> Seen:
        player.play(self.passes, plain := Look(self.step), backward=False)
        player.play(self.passes, look := Look(self.step, plain.mode), self.backward)
        analysis, run = cast(Shadows, look.inspector).result(), look.state.run
        worst = max(analysis.gradients, key=lambda name: analysis.errors[name], default=None)
        blame = analysis.gradients[worst] if worst else analysis.loss or analysis.decision
        if blame is None:
            fix = "Run parts of the model in float32, with ampcheck.keep_fp32, and replay again."
            message = f"{told} No single op explains the difference."
            found = finding(run, "differs-from-fp32", self.passes[0].site, message, fix)
            return Seen(found, mode=plain.mode)
        found = explain_blame(self.profile, run, blame)
        is_in_forward = not self.backward and blame.site.module is not None
        return Seen(
            replace(found, message=f"{told} {found.message}"), is_in_forward, mode=plain.mode
        )

    def fewest_modules(
        self,
        key: str,
        apply: Callable[[nn.Module, list[str]], object],
        most_allowed: float | None = None,
    ) -> list[str]:
        """Returns the modules of one model that cure the fault in FP32, or none if nothing does.

        `apply` keeps the named modules of a copy in FP32. No float16 op may then give a value above
        `most_allowed`.
        """
        prefix = "" if key == self.player.models.main else f"{key}."

        @cache
        def at_fault(kept: tuple[Submodule, ...]) -> str | None:
            """Returns the module still at fault, "" if that is unknown, or None if cured."""

            def prepare(own: str, copy: nn.Module) -> None:
                if own == key and kept:
                    apply(copy, outermost(kept))

            player = replace(self.player, prepare=prepare)
            try:
                seen = self.run(player)
            except (RuntimeError, CannotRepeat):  # Later code does not accept a result in FP32.
                return ""
            if seen.finding is not None:
                return seen.finding.module or ""
            return None if most_allowed is None else self._too_large(player, most_allowed)

        def suspects(kept: tuple[Submodule, ...]) -> list[Submodule]:
            name = at_fault(kept) or ""
            wider = name.startswith(prefix) and widen(Submodule(name.removeprefix(prefix)), kept)
            return [wider] if wider else []

        return outermost(fewest_in_fp32(suspects, lambda kept: at_fault(kept) is None, (), _ROUNDS))

    def _too_large(self, player: Player, most_allowed: float) -> str | None:
        """Returns the first submodule with a float16 value above the limit."""
        ranges = Ranges()

        def prepare(key: str, copy: nn.Module) -> None:
            player.prepare(key, copy)
            ranges.learn_names(player.models.names(key, copy))

        watched = replace(player, prepare=prepare, modes=lambda: [ranges])
        self._with_draws(watched).play(self.passes, None, backward=False)
        sample = ranges.magnitudes([float(each) for each in ranges.unread])
        return next(
            (s.module for (s, _), size in sample.items() if size > most_allowed and s.module), None
        )
