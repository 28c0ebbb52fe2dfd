"""Keeps the files of a trial that wrote a checkpoint, and watches a later trial load them."""

import json
import os
import time
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampcheck.drivers.sandbox.redirection import current_overlay, real_files
from ampcheck.hooks.ops import plain_tensors
from ampcheck.hooks.patching import unobserved
from ampcheck.run.observations import Key, Kind, Observation
from ampcheck.run.record import SiteKind
from ampcheck.run.watch.state import RunState

_LIST = "written_in_training.json"
_SAMPLE = 8


class Checkpoints:
    """The script's side of resuming, in the first run and in the resumed one."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._root = Path(current_overlay().root)
        self._began = 0

    def begin(self) -> None:
        self._began = time.time_ns()

    def sample_moments(self, optimizers: list[Any]) -> None:
        """A few elements of each moment, which is enough to tell whether a checkpoint holds it."""
        with unobserved():
            samples = [torch.zeros(0, device="cpu")]
            for optimizer in optimizers:
                for moment in _moments_of(optimizer):
                    flat = plain_tensors(moment)[0].detach().reshape(-1)
                    samples.append(flat[:: len(flat) // _SAMPLE + 1].float().cpu())
            sample = Observation(values=torch.cat(samples))
        self._state.run.observed[Key(Kind.MOMENTS, step=self._state.step)] = sample

    def keep(self, folder: Path) -> Path | None:
        """Moves the run's files into `folder`, if they are large enough to hold a checkpoint."""
        run = self._state.run
        trained = sum(run.state[name].size for name in run.state if run.state[name].peak_gradient)
        with real_files():
            files = (file for file in self._root.rglob("*") if file.is_file())
            written = [file for file in files if file.stat().st_mtime_ns > self._began]
            if not written or sum(file.stat().st_size for file in written) < trained:
                return None
            (kept := folder / uuid4().hex).mkdir()
            names = [str(file.relative_to(self._root)) for file in written]
            (kept / _LIST).write_text(json.dumps(names))
            for changes in self._root.parent.glob(f"{self._root.name}*"):
                changes.rename(kept / changes.name)
        return kept

    def watch_loading(self) -> None:
        """For a run whose scratch folder is a copy of what `keep` kept."""
        with real_files():
            names = json.loads((self._root.parent / _LIST).read_text())
        written = {os.path.join(self._root, name) for name in names}
        state = self._state

        def note_read(path: str) -> None:
            if path in written and not state.has_begun:
                state.note(SiteKind.CHECKPOINT_READ)

        def note_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
            if SiteKind.CHECKPOINT_READ in state.run.sites:
                state.note(SiteKind.WEIGHTS_LOADED)
                if kwargs.get("assign") or any(args[3:]):
                    state.note(SiteKind.WEIGHTS_ASSIGNED)
            return original(*args, **kwargs)

        def note_optimizer(original: Any, *args: Any, **kwargs: Any) -> Any:
            state.note(SiteKind.OPTIMIZER_LOADED)
            return original(*args, **kwargs)

        state.patches.wrap(Optimizer, "load_state_dict", note_optimizer)
        current_overlay().on_open = note_read
        state.patches.wrap(nn.Module, "load_state_dict", note_weights)


def _moments_of(optimizer: Any) -> list[Tensor]:
    found = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            found += [state[key] for key in sorted(state, key=str)]
    tensors = (each for each in found if isinstance(each, Tensor) and each.layout == torch.strided)
    return [each for each in tensors if each.is_floating_point() and each.dim()]
