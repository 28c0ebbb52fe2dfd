"""Makes a case of a model and data that already exist, and keeps both as they are."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import tee
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ampcheck.cases.case import Case
from ampcheck.errors import InputError
from ampcheck.instrument.isolation import isolated
from ampcheck.instrument.patching import unobserved
from ampcheck.training.batches import map_batch

_USE_THE_COPY = "ampcheck trains copies of it: use the `model` that the function is given."


@contextmanager
def live_case(model: nn.Module, data: Any, functions: Mapping[str, Any]) -> Iterator[Case]:
    """Each run gets a copy of the model. Until the end, nothing may train the original."""
    original = _copy_of(model)
    functions = dict(functions)
    if make_optimizer := functions.get("make_optimizer"):
        functions["make_optimizer"] = lambda copied: _foreign_to(model, make_optimizer(copied))
    with ExitStack() as stack:
        make_data = _repeatable(data, stack)
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule) and module.state_dict():
                stack.enter_context(module.register_forward_pre_hook(_refuse_call))
        yield Case(
            name=type(model).__name__,
            make_model=lambda: _copy_of(original),
            make_data=make_data,
            **functions,
        )


def _copy_of(model: nn.Module) -> nn.Module:
    try:
        with unobserved():
            return copy.deepcopy(model)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied, and every run needs its own: {type(error).__name__}: "
            f"{error}\nPass ampcheck.Case(make_model=...) with a function that builds it."
        ) from error


def _refuse_call(module: nn.Module, inputs: Any) -> None:
    raise InputError(f"A function calls the original model. {_USE_THE_COPY}")


def _foreign_to(model: nn.Module, optimizers: Any) -> Any:
    originals = set(map(id, model.parameters()))

    def refuse_originals(optimizer: Optimizer) -> None:
        if any(id(p) in originals for group in optimizer.param_groups for p in group["params"]):
            raise InputError(f"make_optimizer holds the original model's weights. {_USE_THE_COPY}")

    map_batch(refuse_originals, optimizers, Optimizer)
    return optimizers


def _repeatable(data: Any, stack: ExitStack) -> Callable[[], Any]:
    """A `make_data` that gives the same batches each time."""
    if data is None:
        raise InputError("A model needs data=, an iterable of batches such as a DataLoader.")
    if not isinstance(data, Iterable) or isinstance(data, Mapping | str):
        raise InputError(
            f"data is a {type(data).__name__}, not an iterable of batches. For a single batch, "
            "pass [batch]."
        )
    if isinstance(generator := getattr(data, "generator", None), torch.Generator):
        state = generator.get_state()  # A DataLoader's own, which shuffling advances.
        stack.callback(generator.set_state, state)
    if isinstance(data, Iterator):
        [data] = tee(data, 1)  # It can be read only once, so what it gives is kept.

    def make_data() -> Any:
        return copy.copy(data) if isinstance(data, Iterator) else data

    with isolated(0):
        if not any(True for _ in make_data()):
            raise InputError("data is empty: it gave no batches, so there is nothing to check.")
    return make_data
