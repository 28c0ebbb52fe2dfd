"""Asks the judge whether played passes agree with the same code in FP32.

A finite result need not be a right one: `nan_to_num` makes any overflow finite. So each play is put
into a `Run`, and these are compared by the rule that the checks use.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from ampcheck.hardware.modes import MODES, Mode
from ampcheck.hooks import private
from ampcheck.hooks.patching import unobserved
from ampcheck.judge import floors
from ampcheck.judge.compare import Ruling, compare, judge
from ampcheck.judge.losses import loss_rows
from ampcheck.judge.outputs import output_rows
from ampcheck.judge.table import Row, Runs
from ampcheck.recorder.draws import GivenDraws, SavedDraws
from ampcheck.recorder.player import Player
from ampcheck.recorder.spikes import Spike
from ampcheck.recorder.tape import Pass
from ampcheck.run.observations import Key, Kind, observe, observe_number
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run

_CONTROLS = 3


def compare_with_fp32(player: Player, passes: list[Pass], mode: Mode) -> Ruling:
    """Returns the ruling on the loss and on the models' outputs."""
    drawn = SavedDraws()
    mixed = _run(replace(player, modes=lambda: [*player.modes(), drawn]), passes, mode)
    # From the same seed, a random op may draw other numbers in another dtype.
    same_draws = replace(player, modes=lambda: [GivenDraws(drawn.draws)])
    in_fp32 = replace(same_draws, in_fp32=True)
    runs = Runs(mixed=mixed, reference=_run(in_fp32, passes, mode))
    if not (ruling := judge(compare(runs, _rows))).faults:
        return ruling

    def perturbed_runs(base: Player) -> tuple[Run, ...]:
        players = (_perturbed(base, mode.epsilon, seed) for seed in range(_CONTROLS))
        return tuple(_run(each, passes, mode) for each in players)

    runs = replace(
        runs,
        repeat=_run(in_fp32, passes, mode),
        controls=perturbed_runs(in_fp32),
        retries=perturbed_runs(same_draws),
    )
    return judge(compare(runs, _rows))


def has_spike(spike: Spike, value: float) -> bool:
    """Whether this value rises at least half as far above the usual one as the spike does."""
    if not math.isfinite(value):
        return True
    spiked, other = _empty_run(MODES["fp32"]), _empty_run(MODES["fp32"])
    spiked.observed[Key(Kind.LOSS, step=0)] = observe_number(spike.value - spike.usual)
    other.observed[Key(Kind.LOSS, step=0)] = observe_number(value - spike.usual)
    # The spike's rise is off by more than 100% if it is more than twice the other one.
    runs = Runs(mixed=spiked, reference=other, loss_tolerance=1.0)
    return not judge(compare(runs, loss_rows)).faults


def _rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Raises each floor to `NOISE`, because a saved batch is often an extreme one."""
    rows = list(output_rows(run, reference, mixed))
    if reference.losses:
        rows += loss_rows(run, reference, mixed)
    for row in rows:
        yield replace(row, floor=max(row.floor, floors.NOISE))


def _empty_run(mode: Mode) -> Run:
    return Run(plan=Plan(mode=mode, steps=1, is_watched=False), steps=1, is_call=True)


def _run(player: Player, passes: list[Pass], mode: Mode) -> Run:
    run = _empty_run(mode)

    def note_output(name: str, tensor: Tensor) -> None:
        if tensor.is_floating_point() and tensor.numel():
            label, count = name, 1
            while Key(Kind.OUTPUT, label, 0) in run.observed:
                count += 1
                label = f"{name} (call {count})"
            run.observed[Key(Kind.OUTPUT, label, 0)] = observe(tensor)

    played = replace(player, on_output=note_output).play(passes, None, backward=False)
    if all(each.slot is not None for each in passes):
        run.observed[Key(Kind.LOSS, step=0)] = observe_number(played.loss)
    return run


def _perturbed(player: Player, size: float, seed: int) -> Player:
    """Returns a player that multiplies each weight by a random factor within `size` of 1."""

    def prepare(key: str, copy: nn.Module) -> None:
        player.prepare(key, copy)
        generator = private.Generator().manual_seed(seed)
        for weight in copy.parameters():
            if type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta:
                weight.data = weight.data.clone()  # A copy shares the original's memory.
                with unobserved():
                    factors = torch.empty(weight.shape, dtype=torch.float32, device="cpu")
                    factors.uniform_(1 - size, 1 + size, generator=generator)
                    weight.data.mul_(factors.to(weight.device))

    return replace(player, prepare=prepare)
