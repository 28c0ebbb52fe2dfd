"""`TraceLayers`, which records what goes into and comes out of each module in the first step."""

import os
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache, partial
from traceback import walk_stack
from types import FrameType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ampcheck.hooks import events, line_events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.ops import Op, aten, in_backward, is_view, pass_on
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import users_frames
from ampcheck.hooks.sketch import WIDTH, sketch
from ampcheck.run.batches import tensors_of
from ampcheck.run.coverage import Line
from ampcheck.run.observations import SMALL_MASK
from ampcheck.run.watch.choices import has_plain_values
from ampcheck.run.watch.inspection import Inspector
from ampcheck.run.watch.state import RunState

_MOST_CALLS = 8
"""How many calls of one module are recorded, as when it runs once for each token."""
_READ = aten._local_scalar_dense.default
_real_path = cache(lambda file: os.path.realpath(file))


class ModuleCall(NamedTuple):
    module: str
    occurrence: int


class Place(NamedTuple):
    """The first tensor that a call took or returned, or the gradient of what it returned."""

    call: ModuleCall
    what: Literal["input", "output", "gradient"]


@dataclass
class Layers:
    """The result of `TraceLayers`."""

    values: dict[Place, Tensor] = field(default_factory=dict)
    """Sketches, in the order in which their tensors were computed."""
    callers: dict[ModuleCall, ModuleCall | None] = field(default_factory=dict)
    lines: dict[Line, set[str | None]] = field(default_factory=dict)
    """For each of the given lines that ran, the modules whose methods it ran in, or None."""
    computing: set[Line] = field(default_factory=set)
    """Those that led to an op in the first step."""
    files: set[str] = field(default_factory=set)
    """Those of the given files that were opened."""


class TraceLayers(Inspector):
    """It is given `lines` and `files`, and also notes which of those the run uses, in any step."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._layers = Layers()
        self._stack: list[ModuleCall] = []
        self._counts: Counter[str] = Counter()
        self._owners: dict[Line, dict[int, object]] = defaultdict(dict)
        """The modules are held, so that their ids stay theirs."""

    def install(self, patches: Patches) -> None:
        super().install(patches)
        events.MODULE_CALLED.subscribe(patches, HookOrder.WATCHER, self._call)
        line_events.subscribe(patches, "line", self._note_line)
        sys.addaudithook(self._note_file)  # It cannot be removed, but the process ends soon.

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.state.step_or_before == 0 and not is_view(op) and op is not _READ:
            lines = {(_real_path(f.f_code.co_filename), f.f_lineno) for f in users_frames()}
            self._layers.computing |= lines & self.given.values["lines"]
        return pass_on(op, args, kwargs)

    def wants_update(self, tensors: list[Tensor]) -> bool:
        return False

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        state = self.state
        name = state.module_names.get(id(module))
        is_first_pass = state.step_or_before == 0 and not (in_backward() or private.in_torch_func())
        if name is None or not is_first_pass or self._counts[name] >= _MOST_CALLS:
            return original(module, *args, **kwargs)
        call = ModuleCall(name, self._counts[name])
        self._counts[name] += 1
        self._layers.callers[call] = self._stack[-1] if self._stack else None
        for tensor in tensors_of((args, kwargs))[:1]:
            self._record(Place(call, "input"), tensor)
        self._stack.append(call)
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._stack.pop()
        for tensor in tensors_of(result)[:1]:
            self._record(Place(call, "output"), tensor)
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.register_hook(partial(self._record, Place(call, "gradient")))
        return result

    def _record(self, place: Place, tensor: Tensor | None) -> None:
        with unobserved():
            if tensor is not None and has_plain_values(tensor) and not tensor.is_complex():
                values = tensor.float().nan_to_num(0, 0, 0)
                # A mask's value would dwarf all others.
                self._layers.values[place] = sketch(values.where(values > SMALL_MASK, 0), WIDTH)

    def _note_line(self, frame: FrameType, details: Any) -> None:
        line = _real_path(frame.f_code.co_filename), frame.f_lineno
        if line in self.given.values["lines"]:
            selves = (each.f_locals.get("self") for each, _ in walk_stack(frame))
            modules = (each for each in selves if issubclass(type(each), nn.Module))
            module = next(modules, None)
            self._owners[line][id(module)] = module

    def _note_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_a_path = event == "open" and isinstance(arguments[0], str | os.PathLike)
        if is_a_path and (path := os.path.abspath(arguments[0])) in self.given.values["files"]:
            self._layers.files.add(path)

    def result(self) -> Layers:
        names = self.state.module_names
        for line, owners in self._owners.items():
            self._layers.lines[line] = set(map(names.get, owners))
        return self._layers
