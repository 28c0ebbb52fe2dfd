"""Turns a call's arguments into data that `torch.load(weights_only=True)` opens, and back.

An object is saved as its class's name and its parts. It is rebuilt only if the script has imported
that class, and none of the class's code runs for that.
"""

import enum
import sys
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import numpy
import torch
from torch import Tensor

from ampcheck.recorder.tape import CannotRepeat
from ampcheck.recorder.values import Parts, Slot, built, container_of, parts_of

_AS_THEY_ARE = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype)
_DEEPEST = 12


def name_of(thing: Any) -> str:
    """Returns the name by which `found` finds a class or a function again."""
    module = "__main__" if thing.__module__ == "__mp_main__" else thing.__module__
    return f"{module}:{thing.__qualname__}"


def found(name: str) -> Any:
    """Returns a class or a function of a module that is imported, or None if there is none."""
    module, _, path = name.partition(":")
    try:
        return attrgetter(path)(sys.modules[module])
    except (KeyError, AttributeError):
        return None


def to_plain(value: Any, depth: int = 0) -> Any:
    """Anything but a constant becomes a dict, whose "is" says what it was."""
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is Slot:
        return {"is": "slot", "number": value.number}
    if kind is slice:
        return {"is": "slice", "ends": [to_plain(e) for e in (value.start, value.stop, value.step)]}
    if kind in (torch.device, torch.layout, torch.memory_format, type(...)):
        return {"is": kind.__name__, "name": str(value)}
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
        return {"is": "array", "values": torch.tensor(numpy.array(value), device="cpu")}
    if isinstance(value, enum.Enum):
        return {"is": "member", "class": name_of(kind), "name": value.name}
    if container_of(kind) is None or isinstance(value, torch.nn.Module) or depth > _DEEPEST:
        return {"is": "lost", "class": name_of(kind)}
    items, fields = parts_of(value)
    return {
        "is": "object",
        "class": name_of(kind),
        "container": container_of(kind).__name__,
        "items": [[to_plain(part, depth + 1) for part in item] for item in items],
        "fields": {name: to_plain(each, depth + 1) for name, each in fields.items()},
    }


def from_plain(data: Any, device: torch.device) -> Any:
    """`device` takes the place of the job's GPU."""
    if not isinstance(data, Mapping):
        return data
    match data["is"]:
        case "slot":
            return Slot(data["number"])
        case "slice":
            return slice(*(from_plain(end, device) for end in data["ends"]))
        case "device":
            return torch.device("cpu") if data["name"] == "cpu" else device
        case "layout" | "memory_format":
            return getattr(torch, data["name"].removeprefix("torch."))
        case "ellipsis":
            return ...
        case "array":
            return Tensor.numpy(data["values"])[()]
        case "member" if isinstance(kind := found(data["class"]), enum.EnumType):
            return kind[data["name"]]
        case "object":
            return _object_from(data, device)
    return Missing(data["class"].rpartition(":")[2])


def _object_from(data: Mapping[str, Any], device: torch.device) -> Any:
    kind = found(data["class"])
    items = [(from_plain(key, device), from_plain(value, device)) for key, value in data["items"]]
    if isinstance(kind, type) and container_of(kind) is not None:
        fields = {name: from_plain(each, device) for name, each in data["fields"].items()}
        return built(kind, Parts(items, fields))
    # The class has been renamed, or was defined inside a function.
    if data["container"] in ("tuple", "list"):
        return built(tuple if data["container"] == "tuple" else list, Parts(items, {}))
    return dict(items) if items else Missing(data["class"].rpartition(":")[2])


class Missing:
    """Stands for an object that could not be copied or saved. Any use of it stops the step."""

    def __init__(self, kind: str) -> None:
        vars(self)["kind"] = kind

    def _stop(self, *args: Any, **kwargs: Any) -> Any:
        raise CannotRepeat(f"the step uses a {vars(self)['kind']}, which cannot be copied")

    __getattr__ = __setattr__ = __call__ = __getitem__ = __setitem__ = __iter__ = _stop
    __len__ = __bool__ = __enter__ = __exit__ = __contains__ = __next__ = _stop

    def __del__(self) -> None:
        """Its presence keeps a `Copier` from taking this apart."""
