"""A taped pass as plain data, and the pass that such data stands for in a replay.

The data names the job's modules and torch's functions, and holds no code. So a replay calls the
modules as they are now, and the functions between them as the job called them.
"""

import inspect
import re
import weakref
from collections.abc import Mapping
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import resolve_name

from ampcheck.hooks import private
from ampcheck.hooks.ops import dtype_name
from ampcheck.hooks.sites import Site, is_users
from ampcheck.recorder.inspection import stored_values
from ampcheck.recorder.models import Models, named_modules
from ampcheck.recorder.plain import found, from_plain, name_of, to_plain
from ampcheck.recorder.tape import Call, CannotRepeat, Context, Pass, RandomState, Tape
from ampcheck.recorder.values import Copier, Slot
from ampcheck.report.places import relative

_TENSOR_FUNCTION = re.compile(
    r"torch\.(Tensor|nn\.functional|functional|linalg|special|fft)\.\w+(\.__get__)?"
    r"|torch\.autograd\.grad|aten\.\w+(\.\w+)?"
)
"""A folder may come from anyone, so it may name only these and torch's built-in functions."""


def on_cpu(tensor: Tensor) -> Tensor:
    """Returns a plain copy. Saving a view would save the whole tensor that it is a view of."""
    return stored_values(tensor.detach()).as_subclass(Tensor).to("cpu", copy=True)


def saved_pass(taped: Pass, models: Models, root: Path) -> dict[str, Any]:
    tape, weights = taped.tape, models.weights_by_id()
    calls, needed = tape.leading_to(taped.slot), taped.batch()
    given: dict[int, dict[str, Any]] = {}
    for slot, tensor in tape.given.items():
        if id(tensor) in weights:
            given[slot] = {"weight": weights[id(tensor)]}
        else:
            given[slot] = {
                "tensor": on_cpu(tensor),
                "is_on_cpu": tensor.is_cpu,
                "has_gradient": tensor.requires_grad,
                "is_needed": slot in needed,
                "first_use": tape.first_use(slot),
            }
    return {
        "calls": [_saved_call(call, models, root) for call in calls],
        "given": given,
        "slot": taped.slot,
        "scale_slot": taped.scale_slot,
        "site": _portable(taped.site, root),
    }


def _saved_call(call: Call, models: Models, root: Path) -> dict[str, Any]:
    function = call.function()
    if isinstance(function, nn.Module):
        callee = {
            "model": (key := models.key_of(function)),
            "module": models.path_of(key, function),
        }
    elif call.is_compiled:
        callee = {"function": name_of(function) if isinstance(function, FunctionType) else ""}
    else:
        is_grad = function is torch.autograd.grad
        callee = {
            "torch": "torch.autograd.grad" if is_grad else resolve_name(function) or call.name
        }
    return {
        "callee": callee,
        "inputs": to_plain(call.inputs),
        "reads": call.reads,
        "outputs": call.outputs,
        "changes": call.changes,
        "is_weightless": call.is_weightless,
        "site": _portable(call.site, root),
        "has_gradients": call.context.has_gradients,
        "autocast": {kind: dtype_name(dtype) for kind, dtype in call.context.autocast.items()},
        "generators": call.random.of_torch() if call.random else None,
    }


def _portable(site: Site, root: Path) -> dict[str, Any]:
    return asdict(replace(site, file=site.file and relative(site.file, root)))


def context_of(call: Mapping[str, Any], recorded_on: str, device: torch.device) -> Context:
    dtype = call["autocast"].get(recorded_on)
    return Context(call["has_gradients"], {device.type: getattr(torch, dtype)} if dtype else {})


def loaded_pass(
    data: Mapping[str, Any], models: Models, recorded_on: str, device: torch.device
) -> Pass:
    """Raises `CannotRepeat` if the current code lacks something that the pass called."""
    tape = Tape()
    for slot, each in data["given"].items():
        tape.given[slot] = loaded_tensor(each, models, recorded_on, device)
    for call in data["calls"]:
        tape.calls.append(
            Call(
                callee=_callee(call["callee"], models),
                inputs=from_plain(call["inputs"], device),
                reads=call["reads"],
                outputs=call["outputs"],
                changes=call["changes"],
                site=_here(call["site"]),
                context=context_of(call, recorded_on, device),
                random=call["generators"] and RandomState.from_torch(call["generators"]),
                is_compiled="function" in call["callee"],
                is_weightless=call.get("is_weightless", False),
            )
        )
    if not tape.calls:
        raise CannotRepeat("the recording does not hold the calls of its step")
    loss, site = torch.tensor(torch.nan), _here(data["site"])
    return Pass(tape=tape, slot=data["slot"], scale_slot=data["scale_slot"], loss=loss, site=site)


def loaded_tensor(
    given: Mapping[str, Any], models: Models, recorded_on: str, device: torch.device
) -> Tensor:
    if "weight" in given:
        key, name = given["weight"]
        prefix, _, last = name.rpartition(".")
        weight: Tensor = getattr(_module(models, key, prefix), last)
        return weight
    place = "cpu" if given["is_on_cpu"] and recorded_on != "cpu" else device
    tensor: Tensor = given["tensor"].to(place, copy=True)
    return tensor.requires_grad_(given["has_gradient"])


def _here(site: Mapping[str, Any]) -> Site:
    return Site(**{**site, "file": site["file"] and str(Path(site["file"]).absolute())})


def _module(models: Models, key: str, name: str) -> nn.Module:
    if key not in models.all_keys():
        raise CannotRepeat(f"the script has not called a model of the class {key}")
    if (module := dict(named_modules(models[key])).get(name)) is None:
        raise CannotRepeat(f"the model no longer has a module {name!r}")
    return module


def _callee(callee: Mapping[str, str], models: Models) -> Any:
    if "model" in callee:
        module = _module(models, callee["model"], callee["module"])
        models.add_part(callee["model"], module)
        return weakref.ref(module)
    if "function" in callee:
        function = private.function_before_compiling(found(callee["function"]))
        if isinstance(function, FunctionType) and is_users(function.__code__.co_filename):
            return function
        raise CannotRepeat("its step calls a compiled function that has no name to find it by")
    name = callee["torch"]
    try:
        function = attrgetter(name.removeprefix("torch."))(
            torch.ops if "torch." not in name else torch
        )
    except AttributeError:
        function = None
    is_built_in = re.fullmatch(r"torch\.\w+", name) and inspect.isbuiltin(inspect.unwrap(function))
    if function is None or not (is_built_in or _TENSOR_FUNCTION.fullmatch(name)):
        raise CannotRepeat(f"its step calls {name}, which is not one of torch's own functions")
    return function


def from_first_schema(scope: Any, data: dict[str, Any]) -> dict[str, Any]:
    """Converts what release 0.3.0 saved: one call of a module, or a step's tensors in order."""
    common = {"draws": data["draws"], "backward": data["backward"], "loss_weight": 1.0}
    common |= {"globals": {}, "samples": {}, "scale": None, "spike": None}
    common |= {"models_called": None, "outline": None, "unusual_ops": None}
    autocast = data["autocast"] if scope.kind == "module" and scope.follows_autocast else None
    first_call = {"has_gradients": scope.has_gradients, "autocast": autocast}
    common["first_calls"] = {scope.model: first_call}
    site = asdict(Site())
    empty: dict[str, Any] = {"calls": [], "slot": None, "scale_slot": None, "site": site}
    tensor = {"is_on_cpu": False, "has_gradient": False, "is_needed": True, "first_use": None}
    if scope.kind == "step":
        given = {slot: tensor | each for slot, each in enumerate(data["given"])}
        return common | _as_parts(data["models"]) | {"passes": [empty | {"given": given}]}
    given = {}

    def to_slot(each: Tensor) -> Slot:
        has_gradient = data["backward"] and each.is_floating_point()
        given[len(given)] = tensor | {"tensor": each, "has_gradient": has_gradient}
        return Slot(len(given) - 1)

    call = {
        "callee": {"model": scope.model, "module": scope.module},
        "inputs": to_plain(Copier(to_slot).copy((data["args"], data["kwargs"]))),
        "reads": list(given),
        "outputs": {},
        "changes": [],
        "site": site,
        "has_gradients": True,
        "autocast": data["autocast"],
        "generators": None,
    }
    state = {f"{scope.module}.{name}".removeprefix("."): v for name, v in data["state"].items()}
    passes = [empty | {"calls": [call], "given": given}]
    return common | _as_parts({scope.model: state}) | {"passes": passes}


def _as_parts(states: dict[str, dict[str, Any]]) -> dict[str, Any]:
    weights: dict[str, Any] = {key: {} for key in states}
    scalars: dict[str, Any] = {key: {} for key in states}
    for key, state in states.items():
        for name, value in state.items():
            if isinstance(value, Tensor):
                weights[key][name] = [list(value.shape), 0, value]
            else:
                scalars[key][name] = value
    return {"weights": weights, "scalars": scalars}
