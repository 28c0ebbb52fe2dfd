"""Collects what a replay of an incident needs, and no more than a laptop can run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ampcheck.hooks.ops import wraps_tensors
from ampcheck.hooks.patching import unobserved
from ampcheck.integrations.fsdp import is_sharded
from ampcheck.recorder.draws import SavedDraws
from ampcheck.recorder.folder import Scope
from ampcheck.recorder.inspection import Look, is_finite
from ampcheck.recorder.investigation import Cause, headline
from ampcheck.recorder.models import named_modules
from ampcheck.recorder.repeat import Repeater
from ampcheck.recorder.saved import (
    SavedCall,
    as_plain_data,
    autocast_names,
    bytes_of,
    copy_of_state,
    load_state,
    on_cpu,
    scalars_by_name,
    tensors_by_name,
)
from ampcheck.recorder.tape import CannotRepeat, Context, Pass
from ampcheck.recorder.undo import Undo
from ampcheck.run.batches import tensors_of

SMALL_BYTES = 64 * 2**20
"""The whole model is saved if its weights take no more. Of a larger one, the largest module around
the fault that fits is saved, because a fix is often made in a module's parent."""
MOST_BYTES = 2**30
"""The limit on one incident's weights, inputs and dropout masks."""
_MOST_OUTER = 2


class Replayable(NamedTuple):
    scope: Scope
    data: dict[str, Any]


class _Candidate(NamedTuple):
    """A module around the fault, and the outermost call that it is a part of."""

    key: str
    name: str
    module: nn.Module
    root: nn.Module


def batch_of(taped: Pass) -> dict[str, Any]:
    """The tensors that the pass was given, and the state of torch's generators at its start."""
    random = next((call.random for call in taped.tape.calls if call.random), None)
    return {
        "tensors": [on_cpu(each) for each in taped.batch().values()],
        "generators": random.of_torch() if random else {},
    }


@dataclass(kw_only=True)
class Capture:
    """Repeats the faulty pass once more, and copies out a part that shows the fault by itself."""

    cause: Cause
    repeater: Repeater
    passes: list[Pass]
    """All passes of the step."""
    first_scalars: dict[str, dict[str, Any]]
    """Each model's scalar attributes as they were at its first call, by its key."""
    device: torch.device

    def run(self) -> Replayable | str:
        """Where no part will do, it returns the reason as a clause."""
        obstacles = []
        for attempt in self._attempts():
            try:
                return attempt()
            except CannotRepeat as error:
                obstacles.append(str(error))
            except Exception as error:
                obstacles.append(f"running the faulty module by itself raised {headline(error)}")
        return next(iter(obstacles), "the fault is in code that needs the other ranks to run")

    def _attempts(self) -> list[Callable[[], Replayable]]:
        assert self.cause.look and self.cause.look.origin
        candidates = list(self._candidates(self.cause.look.origin.site.module))
        # An outer module may take an object that cannot be saved, or talk to other ranks.
        catchers = [
            _CallCatcher(each) for each in candidates[:_MOST_OUTER] + candidates[_MOST_OUTER:][-1:]
        ]
        if self.repeater.with_all_ranks:
            self._catch_with_all_ranks(catchers)
            return [partial(self._confirmed, each) for each in catchers]
        modules = [partial(self._module, each) for each in catchers]
        # A backward pass needs the true gradient of the loss, which only the whole step has.
        is_small = sum(map(_weight_bytes, self.repeater.called)) <= SMALL_BYTES
        if is_small and not self.cause.look.failed_in_forward:
            return [self._step, *modules]
        return [*modules, self._step]

    def _candidates(self, faulty_name: str | None) -> Iterator[_Candidate]:
        """The small modules around the fault from the outside in, or else the innermost one."""
        models = self.repeater.models
        for root in self.repeater.called:
            key = models.key_of(root)
            faulty = dict(models.names(key)).get(faulty_name)  # type: ignore[arg-type]
            inside = set(root.modules())
            around = [
                _Candidate(key, name, module, root)
                for name, module in dict(named_modules(models[key])).items()
                if module in inside and faulty in set(module.modules()) and _runs_alone(module)
            ]
            small = [each for each in around if _weight_bytes(each.module) <= SMALL_BYTES]
            yield from small or around[-1:]

    def _module(self, catcher: "_CallCatcher") -> Replayable:
        assert self.cause.taped
        self.repeater.run(self.cause.taped, None, catcher, catcher.draws)
        return self._confirmed(catcher)

    def _catch_with_all_ranks(self, catchers: list["_CallCatcher"]) -> None:
        """The other ranks repeat every pass once now, so this one must too."""
        modes = [*catchers, *(each.draws for each in catchers)]
        for taped in self.passes:
            self.repeater.run(taped, None, *(modes if taped is self.cause.taped else []))

    def _confirmed(self, catcher: "_CallCatcher") -> Replayable:
        """Runs the module on the copies alone, as a replay will."""
        candidate = catcher.candidate
        assert self.cause.look and self.cause.look.origin
        if (saved := catcher.saved) is None:
            raise CannotRepeat(catcher.obstacle)
        models, module = self.repeater.models, candidate.module
        saved.backward = not self.cause.look.failed_in_forward
        saved.state |= self._changed_scalars(candidate.key, candidate.name)
        sharded = is_sharded(models[candidate.key])
        look = Look(self.cause.look.origin.step)
        look.name(models, candidate.key)
        with (undo := Undo()).opened():
            undo.adopt(module)
            load_state(module, saved.state, self.device, keeps_dtypes=not sharded)
            context = saved.context(self.device, self.device.type)
            trace = saved.run(look, module, self.cause.look.origin.site, self.device, context)
        if not look.has_failed:
            raise CannotRepeat("the faulty module's weights and inputs do not show the fault")
        scope = Scope(
            kind="module",
            model=candidate.key,
            module=candidate.name,
            model_bytes=_weight_bytes(models[candidate.key]),
            is_partial=module is not dict(named_modules(candidate.root))[""],
            is_sharded=sharded,
            follows_autocast=saved.autocast == catcher.outer_autocast,
            has_gradients=self.repeater.called.get(candidate.root, True),
            trace=trace,
        )
        return Replayable(scope, vars(saved))

    def _changed_scalars(self, key: str, name: str) -> dict[str, Any]:
        """One that training has not changed is left to the code, so that a fix can change it."""
        first, prefix = self.first_scalars.get(key, {}), f"{name}." if name else ""
        return {
            each.removeprefix(prefix): value
            for each, value in scalars_by_name(self.repeater.models[key]).items()
            if each.startswith(prefix) and first.get(each) != value
        }

    def _step(self) -> Replayable:
        assert self.cause.taped and self.cause.look
        taped, models = self.cause.taped, self.repeater.models
        keys = list(dict.fromkeys(map(models.key_of, self.repeater.called)))
        has_gradients = next(iter(self.repeater.called.values()))
        _require_room([[tensors_by_name(models[key]) for key in keys], taped.batch()])
        self.repeater.run(taped, None, draws := SavedDraws(), has_gradients=False)
        # Tensors that only a metric reads are saved too, so that all are met in the same order.
        needed = taped.batch()
        given = [
            {"tensor": on_cpu(tensor), "is_needed": slot in needed}
            for slot, tensor in taped.tape.given.items()
            if not isinstance(tensor, nn.Parameter) and tensor.dim()
        ]
        data = {
            "models": {k: copy_of_state(models[k]) | self._changed_scalars(k, "") for k in keys},
            "given": given,
            "draws": draws.draws,
            "backward": not self.cause.look.failed_in_forward,
        }
        return Replayable(Scope(kind="step", model=keys[0], has_gradients=has_gradients), data)


def _weight_bytes(module: nn.Module) -> int:
    return bytes_of(list({id(each): each for each in tensors_by_name(module).values()}.values()))


def _runs_alone(module: nn.Module) -> bool:
    """Not a mere container, and with no part whose weights FSDP gathers from other ranks."""
    has_forward = type(module).forward is not nn.Module.forward
    return has_forward and not any(map(is_sharded, module.children()))


def _require_room(value: Any) -> None:
    tensors = tensors_of(value)
    if bytes_of(tensors) > MOST_BYTES:
        raise CannotRepeat("the weights and inputs that it needs take more than 1 GiB")
    if any(wraps_tensors(type(each)) for each in tensors):
        raise CannotRepeat("its weights or inputs are of a tensor subclass, such as DTensor")


class _CallCatcher:
    """Copies a module's first call whose result is not finite, or else its last call."""

    def __init__(self, candidate: _Candidate) -> None:
        self.draws = SavedDraws()
        self.saved: SavedCall | None = None
        self.obstacle = "the faulty module was not called when the step was repeated"
        self.outer_autocast: dict[str, str] = {}
        self.candidate, self._is_final = candidate, False

    def __enter__(self) -> "_CallCatcher":
        module = self.candidate.module
        self._hooks = [
            self.candidate.root.register_forward_pre_hook(self._before_root),
            module.register_forward_pre_hook(self._before, with_kwargs=True),
            module.register_forward_hook(self._after),
        ]
        return self

    def __exit__(self, *exception: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before_root(self, root: nn.Module, args: Any) -> None:
        self.outer_autocast = autocast_names(Context.now())

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_final:
            return
        autocast = autocast_names(Context.now())
        self.draws.draws.clear()
        # It must not raise, since the other ranks may be waiting for this one inside the model.
        try:
            with unobserved():
                _require_room([tensors_by_name(module), args, kwargs])
                self.saved = SavedCall(
                    state=copy_of_state(module),
                    args=as_plain_data(args),
                    kwargs=as_plain_data(kwargs),
                    draws=[],
                    autocast=autocast,
                    backward=False,
                )
        except Exception as error:
            self.saved, self.obstacle, self._is_final = None, str(error), True

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if self.saved and not self._is_final:
            self.saved = replace(self.saved, draws=list(self.draws.draws))
            self._is_final = not all(map(is_finite, tensors_of(result)))
