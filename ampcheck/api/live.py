"""Builds a case from a model and data that already exist, without changing either."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from itertools import tee
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ampcheck.api.caller import save_attributes, save_generators
from ampcheck.cases.case import Case
from ampcheck.errors import InputError
from ampcheck.hooks import events
from ampcheck.hooks.isolation import isolated
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import user_site
from ampcheck.run.batches import map_batch
from ampcheck.virtual.real_tensors import bytes_on_real_gpus

_USE_THE_COPY = (
    "ampcheck trains copies of it, so use the `model` argument that the function is given."
)
_MOST_NAMED = 3


class LiveModel:
    """Wraps the user's model, so that every run gets its own copy.

        with LiveModel(model).as_case(data, functions) as case:
            ...

    Inside the block, calling or training the original model raises `InputError`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._weights = set(map(id, model.parameters()))
        self._refusal: InputError | None = None
        self.notes: list[str] = []
        """Notes for the report on whether the copies were trained in train() or eval() mode."""

    @contextmanager
    def as_case(self, data: Any, functions: Mapping[str, Any]) -> Iterator[Case]:
        """Yields a case that trains copies of the model, and protects the original meanwhile."""
        template, functions = _copy_of(self._model), dict(functions)
        rewind = save_generators(*functions.values())
        if make_optimizer := functions.get("make_optimizer"):
            functions["make_optimizer"] = lambda copied: self._foreign(make_optimizer(copied))

        def make_model() -> nn.Module:
            rewind()  # A function's own random generator must give the same noise in every run.
            return _copy_of(template)

        with Patches() as patches:
            patches.callback(rewind)
            make_data = _repeatable(data, patches)
            name = type(self._model).__name__
            case = Case(name=name, make_model=make_model, make_data=make_data, **functions)
            if case.trains and case.compute_outputs and not template.training:
                case = replace(case, compute_outputs=_in_modes_of(template, case.compute_outputs))
            if case.trains:
                self._prepare_to_train(template)
            self._guard(patches)
            yield case

    def raise_if_refused(self) -> None:
        """Raises the error again if a step tried to train the original model.

        The first time, the run recorded it as a crash, or the user's code caught it.
        """
        if self._refusal is not None:
            raise self._refusal

    def _prepare_to_train(self, template: nn.Module) -> None:
        """Puts a model that is in `eval()` as a whole into `train()` mode.

        `from_pretrained` and validation loops leave a model in `eval()` without the user choosing
        that. Individual submodules in `eval()` may be frozen on purpose, so they stay as they are
        and the report names them.
        """
        if not template.training:
            template.train()
            self.notes.append("The model is in eval(). Its copies were trained in train() mode.")
        if parts := list(_parts_in_eval(template)):
            names = ", ".join(parts[:_MOST_NAMED]) + (", ..." if parts[_MOST_NAMED:] else "")
            self.notes.append(
                f"Not checked: the training path of {names}, which stayed in eval(). If your loop "
                "calls model.train(), call it before the check too."
            )

    def _guard(self, patches: Patches) -> None:
        for module in self._model.modules():
            if not isinstance(module, torch.jit.ScriptModule) and module.state_dict():
                patches.enter_context(module.register_forward_pre_hook(_refuse_call))
        # Each of these changes the weights or their gradients, and any of them may be called first.
        patches.enter_context(register_optimizer_step_pre_hook(self._refuse_training))
        patches.wrap(Optimizer, "zero_grad", self._around_use)
        for event in events.SCALER_UNSCALES, events.SCALER_STEPS:
            event.subscribe(patches, events.HookOrder.STEPS, self._around_use)

    def _around_use(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        for value in *args, *kwargs.values():
            if isinstance(value, Optimizer):
                self._refuse_training(value)
        return original(*args, **kwargs)

    def _refuse_training(self, optimizer: Optimizer, *_: Any) -> None:
        if self._holds_originals(optimizer):
            self._refusal = InputError(
                f"The step uses an optimizer of the original model, at {user_site()}, and would "
                "change its weights. ampcheck trains copies of the model, so use the `optimizer` "
                "argument of train_step, and pass make_optimizer= to choose that optimizer."
            )
            raise self._refusal

    def _foreign(self, optimizers: Any) -> Any:
        """Returns the optimizers, or raises if one of them holds the original model's weights."""

        def refuse_originals(optimizer: Optimizer) -> None:
            if self._holds_originals(optimizer):
                raise InputError(
                    f"make_optimizer holds the original model's weights. {_USE_THE_COPY}"
                )

        map_batch(refuse_originals, optimizers, Optimizer)
        return optimizers

    def _holds_originals(self, optimizer: Optimizer) -> bool:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        return not self._weights.isdisjoint(map(id, weights))


def gpu_of(subject: nn.Module | Case) -> int | None:
    """Returns the index of the model's GPU, or else of a GPU with the caller's tensors."""
    for weight in subject.parameters() if isinstance(subject, nn.Module) else ():
        if weight.is_cuda:
            return weight.get_device()
    if not (held := bytes_on_real_gpus()):
        return None
    current = torch.cuda.current_device()
    return current if current in held else max(held, key=held.__getitem__)


def _in_modes_of(model: nn.Module, function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Wraps `function` so that it first gives the copy the train or eval modes `model` has now."""
    modes = {name: module.training for name, module in model.named_modules()}

    @wraps(function)
    def in_those_modes(copied: nn.Module, batch: Any) -> Any:
        for name, module in copied.named_modules():
            module.training = modes.get(name, False)
        return function(copied, batch)

    return in_those_modes


def _parts_in_eval(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yields the names of the outermost submodules that are in `eval()`."""
    for name, child in module.named_children():
        if child.training:
            yield from _parts_in_eval(child, f"{prefix}{name}.")
        else:
            yield f"`{prefix}{name}`"


def _copy_of(model: nn.Module) -> nn.Module:
    try:
        with unobserved():
            return copy.deepcopy(model)
    except Exception as error:
        raise InputError(
            "The model cannot be copied, but every run needs its own copy: "
            f"{type(error).__name__}: {error}\nPass ampcheck.Case(make_model=...) with a function "
            "that builds it."
        ) from error


def _refuse_call(module: nn.Module, inputs: Any) -> None:
    raise InputError(f"A function calls the original model. {_USE_THE_COPY}")


def _repeatable(data: Any, stack: ExitStack) -> Callable[[], Any]:
    """Returns a `make_data` function that gives the same batches on every call."""
    if data is None:
        raise InputError("A model needs data=, an iterable of batches such as a DataLoader.")
    if not isinstance(data, Iterable) or isinstance(data, Mapping | str):
        raise InputError(
            f"data is a {type(data).__name__}, not an iterable of batches. For a single batch, "
            "pass [batch]."
        )
    stack.callback(save_attributes(data))
    stack.callback(save_generators(data))
    if isinstance(data, Iterator):
        [data] = tee(data, 1)  # An iterator can be read only once, so buffer its batches.

    def make_data() -> Any:
        return copy.copy(data) if isinstance(data, Iterator) else data

    with isolated(0):
        if not any(True for _ in make_data()):
            raise InputError("data is empty: it gave no batches, so there is nothing to check.")
    return make_data
