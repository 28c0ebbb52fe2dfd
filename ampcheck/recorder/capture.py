"""Collects what a replay of an incident needs, without running any of the job's code."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from ampcheck.hooks.ops import dtype_name, wraps_tensors
from ampcheck.hooks.patching import unobserved
from ampcheck.recorder import shards
from ampcheck.recorder.blocks import BlockWatch, blocks_of
from ampcheck.recorder.fingerprint import fingerprint
from ampcheck.recorder.folder import Scope
from ampcheck.recorder.investigation import Step
from ampcheck.recorder.models import Models
from ampcheck.recorder.saved import on_cpu, saved_pass
from ampcheck.recorder.spikes import Spike
from ampcheck.recorder.state import changed, global_numbers, sample_of, scalars_by_name
from ampcheck.recorder.tape import CannotRepeat, Pass

MOST_BYTES = 2**30
"""The limit on the weights that are saved with an incident. Of a larger model, one block is."""
MOST_BYTES_FOR_A_SPIKE = 2**28
"""A spike is only a warning, and must leave room in the folder for a later fault."""


class Selection(NamedTuple):
    """What to save of a step."""

    passes: list[Pass]
    modules: dict[str, str]
    """For each model's key, the module whose weights to save, where "" is the whole model."""
    has_weights: bool = True


def batch_of(passes: list[Pass]) -> dict[str, Any]:
    """The tensors that the passes were given, and the state of torch's generators at the start."""
    random = next((call.random for call in passes[0].tape.calls if call.random), None)
    return {
        "tensors": [on_cpu(each) for taped in passes for each in taped.batch().values()],
        "generators": random.of_torch() if random else {},
    }


@dataclass(kw_only=True)
class Capture:
    """Knows how the job began, so that it can save just what training has changed since."""

    models: Models
    root: Path
    _scalars: dict[str, dict[str, Any]] = field(default_factory=dict)
    _samples: dict[str, Tensor] = field(default_factory=dict)
    _globals: dict[str, dict[str, Any]] | None = None
    _ops: dict[tuple[str, ...], Counter[str]] = field(default_factory=dict)
    _first_autocast: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each model, the autocast under which it was first trained."""

    def note_model(self, key: str) -> dict[int, str]:
        """Call it before each call of a model. At the first, it returns the blocks to watch."""
        if key in self._scalars:
            return {}
        model = self.models[key]
        self._scalars[key] = scalars_by_name(model)
        self._globals = self._globals or global_numbers()
        if any(map(nn.parameter.is_lazy, model.parameters())):
            return {}
        with unobserved():
            parts = shards.parts_of_state(model)
            size = shards.whole_bytes(parts)
            if not shards.is_split(model):
                self._samples[key] = sample_of(model)
        return blocks_of(model, parts, MOST_BYTES) if size > MOST_BYTES else {}

    def note_pass(self, taped: Pass) -> None:
        if taped.models not in self._ops:
            self._ops[taped.models] = taped.count_ops()
            for key, context in self._first_calls([taped]).items():
                self._first_autocast.setdefault(key, context["autocast"])

    def _first_calls(self, passes: list[Pass]) -> dict[str, dict[str, Any]]:
        """Returns the switches under which each model was first called on the way to a loss."""
        found: dict[str, dict[str, Any]] = {}
        for call in (call for each in passes for call in each.tape.leading_to(each.slot)):
            if call.is_of_a_model and call.callee() is not None:
                autocast = {kind: dtype_name(each) for kind, each in call.context.autocast.items()}
                context = {"autocast": autocast, "has_gradients": call.context.has_gradients}
                found.setdefault(self.models.key_of(call.function()), context)
        return found

    def select(self, passes: list[Pass], blocks: BlockWatch, is_spike: bool) -> Selection:
        if obstacle := next((each.tape.obstacle for each in passes if each.tape.obstacle), None):
            raise CannotRepeat(obstacle)
        calls = [call for each in passes for call in each.tape.leading_to(each.slot)]
        keys = [self.models.key_of(call.function()) for call in calls if call.is_of_a_model]
        if any(call.is_compiled for call in calls):  # The function may call any of them.
            keys += self.models.all_keys()
        if not keys:
            raise CannotRepeat("the recorder saw no call of a torch.nn.Module that led to the loss")
        whole = dict.fromkeys(keys, "")
        size = sum(shards.whole_bytes(self.parts(key, "")) for key in whole)
        if size <= (MOST_BYTES_FOR_A_SPIKE if is_spike else MOST_BYTES):
            return Selection(passes, whole)
        if not is_spike and (faulty := blocks.first_faulty(calls[0].site)):
            block, alone = faulty
            self.models.add_part(block.key, block.call.function())
            return Selection([alone], {block.key: block.name})
        return Selection(passes, whole, has_weights=False)

    def parts(self, key: str, module: str) -> dict[str, shards.Part]:
        with unobserved():
            return shards.inside(shards.parts_of_state(self.models[key]), module)

    def sharded(self, selection: Selection) -> dict[str, str]:
        """Returns the modules of which the other ranks hold a part."""
        modules = selection.modules if selection.has_weights else {}
        return {key: name for key, name in modules.items() if shards.is_split(self.models[key])}

    def shard(self, modules: dict[str, str]) -> dict[str, Any]:
        known = (key for key in modules if key in self.models.all_keys())
        return {key: shards.saved_parts(self.parts(key, modules[key])) for key in known}

    def replayable(
        self, step: Step, selection: Selection, whole: list[Pass], spike: Spike | None
    ) -> tuple[Scope, dict[str, Any]]:
        """`whole` holds the passes that the selection is from. It may be just a block of one."""
        models, (passes, modules, has_weights) = self.models, selection
        values = [part.values for key in modules for part in self.parts(key, modules[key]).values()]
        given = [tensor for each in passes for tensor in each.batch().values()]
        if any(wraps_tensors(type(tensor)) for tensor in (*values, *given)):
            raise CannotRepeat("its weights or inputs are of a tensor subclass")
        numbers = {
            m: changed((self._globals or {}).get(m, {}), v) for m, v in global_numbers().items()
        }
        data = {
            "passes": [saved_pass(each, models, self.root) for each in passes],
            "weights": self.shard(modules) if has_weights else {},
            "samples": {} if has_weights else self._samples_now(modules),
            "scalars": {key: self._changed_scalars(key, modules[key]) for key in modules},
            "globals": numbers,
            "first_calls": self._first_calls(whole),
            "first_autocast": self._first_autocast,
            "scale": step.scale if step.are_losses_scaled else None,
            "loss_weight": step.loss_weight,
            "backward": not step.bad_passes if spike is None else spike.what != "loss",
            "spike": spike and asdict(_share_of(spike, step, passes)),
            **self._description(whole[0]),
            "descriptions": [self._description(each) for each in whole],
        }
        key, module = next(iter(modules.items()))
        scope = Scope(
            kind="passes",
            model=key,
            module=module,
            model_bytes=shards.whole_bytes(self.parts(key, "")),
            is_partial=bool(module),
            is_sharded=any(shards.is_split(models[each]) for each in modules),
            has_weights=has_weights,
            fingerprint=fingerprint(models, passes, self._scalars, numbers),
        )
        return scope, data

    def _description(self, taped: Pass) -> dict[str, Any]:
        """Returns what a replay compares the script's own pass with."""
        return {
            "models_called": list(taped.models),
            "outline": taped.outline(),
            "unusual_ops": self._unusual_ops(taped),
        }

    def _samples_now(self, keys: dict[str, str]) -> dict[str, list[Tensor]]:
        with unobserved():
            known = (key for key in keys if key in self._samples)
            return {
                key: [self._samples[key].cpu(), sample_of(self.models[key]).cpu()] for key in known
            }

    def _changed_scalars(self, key: str, module: str) -> dict[str, Any]:
        now = changed(self._scalars.get(key, {}), scalars_by_name(self.models[key]))
        return {name: value for name, value in now.items() if name.startswith(module)}

    def _unusual_ops(self, taped: Pass) -> dict[str, int]:
        """Returns the ops and numbers of this loss that the job's first one had fewer of."""
        first, now = self._ops.get(taped.models, Counter()), taped.count_ops()
        return {name: now[name] for name in now - first}


def _share_of(spike: Spike, step: Step, passes: list[Pass]) -> Spike:
    """Of a loss that is added up over several passes, only the worst pass is saved."""
    if spike.what != "loss":
        return spike
    share = len(passes) / len(step.passes)
    return replace(spike, value=max(step.losses) * step.loss_weight, usual=spike.usual * share)
