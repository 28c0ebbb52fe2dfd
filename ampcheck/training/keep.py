"""The fix that ampcheck tries, for users to apply."""

from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn

from ampcheck.errors import unknown
from ampcheck.instrument.ops import widened
from ampcheck.training.batches import map_batch

Model = TypeVar("Model", bound=nn.Module)


def keep_fp32(model: Model, *modules: str) -> Model:
    """Runs these submodules outside autocast, on FP32 inputs. Returns the model itself.

    Names are those of `model.named_modules()`, and `*` matches any text in one.
    """
    named = dict(model.named_modules())
    for pattern in modules:
        matches = [module for name, module in named.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise unknown("module", pattern, [name for name in named if name][:200], "the model")
        for module in matches:
            if not isinstance(module.forward, _InFp32):
                module.forward = _InFp32(module)
    return model


class _InFp32:
    """An object rather than a closure, so that the model can still be copied and pickled."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own_forward = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        return self.own_forward or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_batch(widened, (args, kwargs))
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return self.__wrapped__(*args, **kwargs)
