"""Names a job's models and their modules, alike in the recorded job and in a replay."""

import sys
import traceback
import weakref
from collections import Counter
from types import CodeType
from typing import Any

from torch import nn

from ampcheck.drivers.script.model import unwrapped
from ampcheck.hooks.sites import is_users
from ampcheck.integrations.fsdp import plain_name


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_parallel_wrapper(module: Any) -> bool:
    """Whether it is DDP or DeepSpeed's engine, whose `module` is the user's model."""
    is_engine = any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)
    return is_engine or isinstance(module, nn.parallel.DistributedDataParallel)


def is_redirected(module: nn.Module) -> bool:
    """Whether Lightning has pointed the module's `forward` at its `training_step` for one call.

    It does so under DDP and FSDP. Repeating that call would log twice.
    """
    return getattr(vars(module).get("forward"), "__name__", None) == "wrapped_forward"


def plain_path(name: str) -> str:
    """Returns a module's or a weight's name without the parts that FSDP and torch.compile add."""
    return ".".join(part for part in plain_name(name).split(".") if part != "_orig_mod")


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """By the names that the user knows. A wrapper comes before the module of the same name."""
    return [(plain_path(name), module) for name, module in model.named_modules()]


class Models:
    """The models that the job has called. Each has a key such as "Net", or "Net#2" for a second.

    Where a module's own method calls its parts, as Lightning's `training_step` does, that module is
    the model although it is never called itself.
    """

    def __init__(self) -> None:
        self.main: str | None = None
        """The key of the first model that was called with gradients."""
        self.needs_self = False
        """Whether only a method whose first argument is called `self` counts, as in schema 1."""
        self._by_key = weakref.WeakValueDictionary[str, nn.Module]()
        self._keys = weakref.WeakKeyDictionary[nn.Module, str]()
        self._classes = Counter[str]()

    def __getitem__(self, key: str) -> nn.Module:
        return self._by_key[key]

    def names(self, key: str, copy: nn.Module | None = None) -> list[tuple[str, nn.Module]]:
        """A model's modules, or its copy's. Outside the main model, names begin with the key."""
        named = named_modules(self[key] if copy is None else copy)
        if key == self.main:
            return named
        return [(f"{key}.{name}".removesuffix("."), module) for name, module in named]

    def all_keys(self) -> list[str]:
        return list(self._by_key)

    def holding(self, module: nn.Module) -> str | None:
        """Returns the key of the known model that has this module in it, if there is one."""
        return next(
            (k for k, model in self._by_key.items() if module in set(model.modules())), None
        )

    def path_of(self, key: str, module: nn.Module) -> str:
        return next(name for name, each in named_modules(self[key]) if each is module)

    def weights_by_id(self) -> dict[int, list[str]]:
        """Returns each weight's key and name."""
        return {
            id(weight): [key, plain_path(name)]
            for key, model in self._by_key.items()
            for name, weight in model.named_parameters()
        }

    def key_of(self, module: nn.Module) -> str:
        """The key of the model that holds this module. Ask first while the module is called."""
        if module not in self._keys or self._keys[module] not in self._by_key:
            model = unwrapped(_owner_on_the_stack(module, self.needs_self))
            key = next((key for key, each in self._by_key.items() if each is model), None)
            self._keys[module] = key or self._add(model)
        return self._keys[module]

    def is_part(self, module: nn.Module) -> bool:
        """Whether a running method of a model with weights is calling this module of its own."""
        owner = _owner_on_the_stack(module, self.needs_self)
        return owner is not module and has_weights(owner)

    def add_part(self, key: str, module: nn.Module) -> None:
        """Tells `key_of` the model of a module that is asked about after its call."""
        self._keys[module] = key

    def _add(self, model: nn.Module) -> str:
        inner = dict(named_modules(model))[""]
        name = type(inner).__name__.removeprefix("FSDP")  # FSDP2 renames the class.
        self._classes[name] += 1
        key = name if self._classes[name] == 1 else f"{name}#{self._classes[name]}"
        self._by_key[key] = model
        return key


def _owner_on_the_stack(module: nn.Module, needs_self: bool) -> nn.Module:
    """The outermost module that holds this one, among those whose methods are running."""
    owner = module
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) or (not needs_self and _is_users_method(code)):
            caller = frame.f_locals.get(code.co_varnames[0])
            if isinstance(caller, nn.Module) and any(each is owner for each in caller.modules()):
                owner = caller
    # A wrapper such as Fabric's holds DDP, and the user's model is inside that.
    inner: Any = (each.module for each in owner.modules() if is_parallel_wrapper(each))
    return next((m for m in inner if any(each is module for each in m.modules())), owner)


def _is_users_method(code: CodeType) -> bool:
    scope = code.co_qualname.rpartition(".")[0]
    is_in_a_class = bool(scope) and not scope.endswith(">")
    return is_in_a_class and code.co_argcount > 0 and is_users(code.co_filename)
