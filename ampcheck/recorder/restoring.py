"""Puts a saved step back into the script that a replay has started."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ampcheck.hardware.profile import Profile
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import user_site
from ampcheck.recorder import folder, shards, staging
from ampcheck.recorder.agreement import has_spike
from ampcheck.recorder.fingerprint import fingerprint
from ampcheck.recorder.folder import Incident, Job
from ampcheck.recorder.models import Models
from ampcheck.recorder.player import Player
from ampcheck.recorder.saved import context_of, from_first_schema, loaded_pass
from ampcheck.recorder.spikes import Spike
from ampcheck.recorder.state import load_globals, load_state, sample_of, scalars_by_name
from ampcheck.recorder.tape import CannotRepeat, Context, Pass, RandomState
from ampcheck.recorder.trial import Seen, Trial

_NEARLY_THE_SAME = 0.02
"""Weights within this share of the job's are as good as the job's own."""
_SAME_SPIKE = 0.25
"""With weights from a checkpoint, a spike must come within this share of the recorded one."""
_NO_WEIGHTS = (
    "its weights were too large to save, or lay on several ranks, and the script does not load a "
    "checkpoint from shortly before that step"
)

Autocast = dict[str, torch.dtype]


class SavedStep:
    """The files of one incident, and what follows from them for the current code."""

    def __init__(self, path: Path, incident: Incident, job: Job, device: torch.device) -> None:
        assert incident.scope is not None
        self._incident, self._scope = incident, incident.scope
        self._recorded_on, self._device = job.device, device
        self.data = folder.read_tensors(path, incident, "replay.pt")
        if self._scope.kind != "passes":
            self.data = from_first_schema(self._scope, self.data)
        if "draws.pt" in incident.files:
            self.data["draws"] = folder.read_tensors(path, incident, "draws.pt")
        self._shards = folder.read_shards(path)
        self._weights: dict[str, dict[str, Tensor]] = {}
        self._scalars: dict[str, dict[str, Any]] = {}
        """Each model's attributes at the script's first call of it."""
        self._edits: dict[str, tuple[Autocast, Autocast]] = {}
        """For each model whose autocast has been edited, the job's and the script's."""
        self._autocast_doubt: str | None = None
        self._begins_in_another_precision = False
        self._has_changed = True
        self._has_the_jobs_weights = True

    @property
    def keys(self) -> list[str]:
        return list(self.data["scalars"])

    @property
    def is_sharded(self) -> bool:
        return self._scope.is_sharded

    @property
    def can_use_own_step(self) -> bool:
        is_one_call = self._scope.is_partial or self._scope.kind == "module"
        return len(self.data["passes"]) == 1 and not is_one_call

    @property
    def has_bad_weights(self) -> bool:
        tensors = (each for state in self._weights.values() for each in state.values())
        with unobserved():
            return any(each.is_floating_point() and each.isnan().any() for each in tensors)

    def note_model(self, models: Models, key: str) -> None:
        """Call it before each call of a saved model. It notes how the script has built it."""
        if key in self._scalars:
            return
        self._scalars[key] = scalars_by_name(models[key])
        # A script may train on the CPU although the profile offers it a GPU.
        places = (each.device for each in models[key].parameters() if not each.is_meta)
        if not self._scope.is_sharded:
            self._device = next(places, self._device)

    def accepts_call(self, key: str, context: Context, is_training: bool) -> bool:
        """Returns whether this call of a model stands for the job's, and if so takes its autocast.

        A call under another autocast may be a sanity check. It shows an edit only if it is known to
        be training, and if the job did not begin its own training in the same way.
        """
        call = self.data["first_calls"].get(key, {"has_gradients": True, "autocast": None})
        if call["has_gradients"] != context.has_gradients:
            return False
        if call["autocast"] is None or (then := self._autocast(call)) == context.autocast:
            return True
        if not is_training:
            return False
        first = self.data.get("first_autocast", {}).get(key)
        if first is not None and self._autocast(call | {"autocast": first}) == context.autocast:
            self._begins_in_another_precision = True
            return True
        if first is None and not context.autocast:
            self._autocast_doubt = (
                "the script's first step runs outside autocast, and the recording does not show "
                "whether the job's did"
            )
        self._edits[key] = then, context.autocast
        return True

    def _autocast(self, call: dict[str, Any]) -> Autocast:
        return context_of(call, self._recorded_on, self._device).autocast

    def prepare(self, models: Models) -> None:
        """Notes what the script has made of the models, and then gives them the saved state."""
        if self._scope.fingerprint is not None:
            self._has_changed = self._fingerprint(models) != self._scope.fingerprint
        self._has_changed |= bool(self._edits)
        if not self._scope.has_weights:
            self._has_the_jobs_weights = all(self._is_close(models, key) for key in self.keys)
        for key, own in self.data["weights"].items():
            with unobserved():
                whole = shards.joined([own, *(each[key] for each in self._shards if key in each)])
            if whole is None:
                raise CannotRepeat("the other ranks did not save their parts of the weights")
            self._weights[key] = whole
        if self._scope.is_sharded and not self._scope.has_weights:
            raise CannotRepeat("its weights lay on several ranks, and were not saved")
        for key in self.keys if self._scope.is_sharded else ():
            staging.unshard(models[key])
        self.restore(models)

    def _fingerprint(self, models: Models) -> str | None:
        scalars = {key: self._scalars[key] for key in self.keys}
        try:
            return fingerprint(models, self._passes(models), scalars, self.data["globals"])
        except CannotRepeat:
            return None

    def _is_close(self, models: Models, key: str) -> bool:
        """Whether the script has loaded weights like the job's, and not the job's first ones."""
        if key not in self.data["samples"]:
            return False
        first, then = self.data["samples"][key]
        with unobserved():
            if (now := sample_of(models[key]).cpu()).shape != then.shape:
                return False
            allowed = max((then - first).norm() / 2, _NEARLY_THE_SAME * then.norm())
            return bool((now - then).norm() <= allowed)

    def restore(self, models: Models) -> None:
        load_globals(self.data["globals"])
        for key in self.keys:
            state = self._weights.get(key, {}) | self.data["scalars"][key]
            if misfits := load_state(models[key], state, self._device, self._scope.is_sharded):
                raise CannotRepeat(
                    f"the model has changed, and has no place for the saved {misfits[0]}"
                )
        generators = (call["generators"] for call in self.data["passes"][0]["calls"])
        if first := next(filter(None, generators), None):
            RandomState.from_torch(first).restore()

    def _passes(self, models: Models) -> list[Pass]:
        passes = [
            loaded_pass(p, models, self._recorded_on, self._device) for p in self.data["passes"]
        ]
        here = user_site()
        for call in (call for each in passes for call in each.tape.calls):
            keys = [models.key_of(call.function())] if call.is_of_a_model else self.keys
            for then, now in (self._edits[key] for key in keys if key in self._edits):
                if call.context.autocast == then:
                    call.context = replace(call.context, autocast=now)
                    break
            if call.is_of_a_model and len(self.keys) == 1:  # An edit may have moved the line.
                call.site = here
        return passes

    def trial(self, models: Models, profile: Profile, own: Pass | None = None) -> Trial:
        """Returns the trial of the job's passes, or of the script's `own` pass."""
        data, scale = self.data, self.data["scale"]
        if own is not None:
            scale = self._with_the_jobs_scale(own)
        spike = data["spike"] and Spike(**data["spike"])
        player = Player(
            models=models,
            device=self._device,
            is_in_job=False,
            scale=scale,
            at_lowest_scale=not spike,
        )
        return Trial(
            player=player,
            passes=self._passes(models) if own is None else [own],
            step=self._incident.step,
            recorded=self._incident.finding,
            profile=profile,
            backward=data["backward"],
            draws=data.get("draws", []),
            spike=spike,
            loss_weight=data["loss_weight"],
        )

    def keep_the_faulty_pass(self, trial: Trial) -> None:
        """Of several passes, keeps one that has the fault by itself, for the script's own step."""
        if len(trial.passes) == 1 or trial.spike or "descriptions" not in self.data:
            return
        for index, each in enumerate(trial.passes):
            if replace(trial, passes=[each]).is_not_finite():
                self.data["passes"] = [self.data["passes"][index]]
                self.data.update(self.data["descriptions"][index])
                return

    def _with_the_jobs_scale(self, own: Pass) -> float | None:
        if own.scale_slot not in own.tape.given:
            return None
        scale: float = self.data["scale"] or 1.0
        own.tape.given[own.scale_slot] = torch.full_like(own.tape.given[own.scale_slot], scale)
        return scale

    def is_like(self, own: Pass, models: Models) -> bool:
        """Whether this is the script's version of the saved pass, and not a GAN's other one."""
        called = {models.key_of(call.function()) for call in own.tape.calls if call.is_of_a_model}
        calls = self.data["passes"][0]["calls"]
        if not calls or any("function" in call["callee"] for call in calls):
            return set(self.keys) <= called
        return list(own.models) == self.data["models_called"]

    def differs_from(self, own: Pass) -> bool:
        """Whether the script's pass computes in another way than the job's did."""
        return self._has_changed or own.outline() != self.data["outline"]

    def why_not_own_step(self) -> str | None:
        """Returns a clause, if the script's first step may not be in the incident's precision."""
        if self._begins_in_another_precision:
            return "the script's first step runs under another autocast than the faulty step did"
        return self._autocast_doubt

    def why_not_fixed(self) -> str | None:
        """Returns a clause, if the job's own calls could be right now without any fix."""
        if not self._has_the_jobs_weights:
            return _NO_WEIGHTS
        if not self._has_changed:
            return "the code of its model has not changed"
        return self._autocast_doubt

    def why_not_trusted(self, seen: Seen) -> str | None:
        """Returns a clause, if the weights are too unlike the job's to judge a spike by."""
        if self._scope.has_weights or not self.data["spike"] or seen.value is None:
            return None
        spike = Spike(**self.data["spike"])
        is_alike = abs(seen.value - spike.value) <= _SAME_SPIKE * (spike.value - spike.usual)
        is_gone = not has_spike(spike, seen.value)
        return None if self._has_the_jobs_weights and (is_alike or is_gone) else _NO_WEIGHTS
