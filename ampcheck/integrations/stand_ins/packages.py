"""Makes the stand-ins importable under their libraries' names.

A library is provided only after a run has failed without it, since code that imports it optionally
has a fallback of its own, and that is what runs where the library is missing.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ampcheck.hooks.imports import after_import
from ampcheck.hooks.patching import Patches
from ampcheck.integrations.stand_ins import apex, flash_attn, xformers
from ampcheck.integrations.stand_ins.usage import USAGE
from ampcheck.virtual.limits import NotSimulated


class _Library(NamedTuple):
    stand_ins: ModuleType
    version: str
    mentions: str
    """A pattern for the ways in which an error, or the line that raises it, names the library."""


_LIBRARIES = {
    "flash_attn": _Library(flash_attn, "2.8.3", r"flash[-_ ]?att"),
    "xformers": _Library(xformers, "0.0.32", r"xformers|memory_efficient_attention"),
    "apex": _Library(apex, "0.1", r"\bapex\b|FusedAdam|Fused(Layer|RMS)Norm"),
}


def library_named_in(texts: Iterable[str], provided: Iterable[str]) -> str | None:
    """Returns the first library that these parts of an error name, unless it is provided."""
    missing = [name for name in _LIBRARIES if name not in provided]
    named = (n for text in texts for n in missing if re.search(_LIBRARIES[n].mentions, text, re.I))
    return next(named, None)


def provide(patches: Patches, libraries: Iterable[str]) -> None:
    """Until `patches` is closed, importing one of these libraries gives its stand-ins."""
    for name in libraries:
        if any(isinstance(finder, _Finder) and finder.name == name for finder in sys.meta_path):
            continue
        hidden, finder = _unload(name), _Finder(name)
        sys.meta_path.insert(0, finder)
        patches.callback(sys.modules.update, hidden)
        patches.callback(_unload, name)
        patches.callback(sys.meta_path.remove, finder)


def _unload(library: str) -> dict[str, ModuleType]:
    # transformers remembers which packages it has found.
    for name, function in vars(sys.modules.get("transformers.utils.import_utils", sys)).items():
        if name.startswith("is_") and re.search(_LIBRARIES[library].mentions, name):
            getattr(function, "cache_clear", tuple)()
    names = [name for name in sys.modules if name.partition(".")[0] == library]
    return {name: sys.modules.pop(name) for name in names}


class _Finder(DistributionFinder):
    """Finds and loads every module of one library, and gives the library's version."""

    def __init__(self, name: str) -> None:
        self.name, self._library = name, _LIBRARIES[name]

    def find_spec(self, name: str, *arguments: Any, **options: Any) -> ModuleSpec | None:
        is_own = name.partition(".")[0] == self.name
        return ModuleSpec(name, self, is_package=True) if is_own else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        members = self._library.stand_ins.MODULES.get(module.__name__, ())
        vars(module).update({member.__name__: member for member in members})
        vars(module).update(__version__=self._library.version)
        vars(module).update(__getattr__=partial(self._missing, module.__name__))

    def _missing(self, module: str, name: str) -> Any:
        """Any other name can be imported, since it may never be used. Using it is an error."""
        if name.startswith("__"):
            raise AttributeError(name)
        if f"{module}.{name}" in self._library.stand_ins.MODULES:
            return import_module(f"{module}.{name}")
        return _Missing(f"{module}.{name}", (), {})

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        if context is None or (context.name or self.name).replace("-", "_") == self.name:
            yield _Release(self.name, self._library.version)


class _Missing(type):
    """An entry point that has no stand-in. It is a class, so that it can be a base class."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotSimulated(next(each.__name__ for each in cls.__mro__ if "." in each.__name__))

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Missing(f"{cls.__name__}.{name}", (), {})


class _Release(Distribution):
    def __init__(self, name: str, version: str) -> None:
        self._files = {"METADATA": f"Name: {name}\nVersion: {version}\n", "top_level.txt": name}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(path)


def follow_mode(patches: Patches, is_16_bit: bool) -> None:
    """Lets an FP32 run pass FP32 to 16-bit kernels. Of the real ones, only flash_attn's refuse."""
    patches.set(USAGE, "is_strict", is_16_bit)
    after_import(patches, "flash_attn.flash_attn_interface", partial(_share_kernels, patches))


def _share_kernels(patches: Patches, module: ModuleType) -> None:
    """Replaces the real flash_attn's kernels, in every module that has imported them by now."""
    for stand_in in flash_attn.KERNELS:
        real = vars(module).get(stand_in.__name__, stand_in)
        if real is stand_in or hasattr(real, "stand_in"):
            continue
        either = _real_in_16_bits(real, stand_in)
        for holder in list(sys.modules.values()):
            if type(holder) is ModuleType and vars(holder).get(stand_in.__name__) is real:
                patches.set(holder, stand_in.__name__, either)


def _real_in_16_bits(real: Callable[..., Any], stand_in: Callable[..., Any]) -> Any:
    """It decides at each call, because code may keep it for later runs."""

    @wraps(real)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (real if USAGE.is_strict else stand_in)(*args, **kwargs)

    vars(either)["stand_in"] = stand_in
    return either
