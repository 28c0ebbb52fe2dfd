"""Observes the values that leave torch: validation losses, metrics, guards and saved tensors.

A value counts as read when Python takes a number from it or tests it, when it is copied to the
host, and when it is printed, saved or passed to NumPy. A scalar that was reduced from a tensor and
that no op uses also counts, since it is presumably kept for logging.

A NaN that goes into an argmax or a comparison is recorded too, since their results would hide it.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ampcheck.hooks import private
from ampcheck.hooks.ops import (
    HALF,
    Op,
    aten,
    in_backward,
    is_view,
    mutates,
    overloads,
    storage_of,
    tensors_in,
)
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import norms
from ampcheck.hooks.tags import Tag
from ampcheck.run.observations import (
    FEW,
    Key,
    Kind,
    Observation,
    named_parts,
    observe,
    observe_number,
)
from ampcheck.run.watch import lineage
from ampcheck.run.watch.state import RunState
from ampcheck.virtual.placement import is_on_gpu

_REDUCED = Tag[bool]("reduced")
_ROUNDED = Tag[bool]("rounded")
_STACKED = Tag[bool]("stacked")
"""Marks a vector of separate numbers, such as metrics that are gathered to be read at once."""
_STACK = aten.stack.default
_GUARDS = overloads("nan_to_num nan_to_num_")
_DECIDING = overloads(
    "argmax.default argmin.default max.dim min.dim topk.default sort.default sort.stable "
    "gt.Scalar gt.Tensor ge.Scalar ge.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor "
    "eq.Tensor ne.Tensor isnan.default isinf.default nansum.default nan_to_num.default "
    "nan_to_num_.default"
)
"""Ops whose result can hide a NaN. `isfinite` decomposes into `eq`, and `nanmean` into `nansum`."""
_TESTS_OF_INFINITY = _GUARDS | overloads("isinf.default eq.Tensor")
_CAST, _COPY, _ITEM = aten._to_copy.default, aten.copy_.default, aten._local_scalar_dense.default
_NAMES = {Kind.READ: "", Kind.COUNT: "a count"}
_MOST_KEPT = 256
"""The most reads to keep per line and step. Later ones are kept only if they are not finite."""


class Reads:
    """Records the values that the code reads, from every thread, in `Run.observed`."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._main_thread = threading.get_ident()
        self._unused: dict[int, tuple[Site, Tensor]] = {}
        """The reduced scalars that no op has used yet, by the id of their storage."""
        self._decided_on: list[tuple[Site, Op, Tensor]] = []
        """The largest magnitude in each tensor that went into a `_DECIDING` op, or NaN if it had
        one.
        """
        self._counts: Counter[tuple[str, int | None, Site]] = Counter()
        self._is_in_method = threading.local()
        self.on_read: Callable[[Site, Tensor], None] = lambda site, tensor: None
        self.on_copy: Callable[[Site, Tensor], None] = lambda site, tensor: None
        """Called with each floating-point tensor that the code copies from the GPU."""
        self.on_not_finite: Callable[[float], None] = lambda value: None
        """Called when the code reads a non-finite scalar that requires grad, and so may be the
        loss.
        """

    def install(self, patches: Patches) -> None:
        """Patches the functions that read a tensor without an op that a dispatch mode would see."""
        for name in ("tolist", "numpy", "__repr__"):
            patches.wrap(Tensor, name, self._read_by_method)
        patches.wrap(torch, "save", self._save)

    @property
    def is_active(self) -> bool:
        """Whether reads are recorded now. They are not during backward or an optimizer's update.

        Before the first step, recording starts at the first autocast region. That distinguishes a
        validation pass from building the model and the data.
        """
        state = self._state
        has_started = state.has_begun or bool(state.run.regions)
        is_updating = state.update or state.is_unscaling or state.is_in_an_engine
        return has_started and not ((is_updating and self._is_main_thread()) or in_backward())

    def _is_main_thread(self) -> bool:
        return threading.get_ident() == self._main_thread

    def _is_users_call(self) -> bool:
        """Whether the read is the user's. ampcheck's own reads run with no dispatch mode active."""
        is_nested = getattr(self._is_in_method, "value", False)
        return private.count_dispatch_modes() > 0 and not is_nested and self.is_active

    def _read_by_method(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._is_users_call():
            return original(tensor, *args, **kwargs)
        self._is_in_method.value = True
        try:
            result = original(tensor, *args, **kwargs)
        finally:
            self._is_in_method.value = False
        if _is_readable(tensor):
            self._take(self._state.site(), tensor)
        return result

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_users_call():
            saved = args[0] if args else kwargs.get("obj")
            with unobserved():  # State tensors are skipped, since they are compared separately.
                known = {id(storage_of(each)) for each in self._state.trained_tensors()}
            for name, part in named_parts(saved, "saved"):
                is_result = isinstance(part, Tensor) and _is_readable(part)
                if is_result and id(storage_of(part)) not in known:
                    self._record(self._state.site(), part, name)
        return original(*args, **kwargs)

    def note(self, op: Op, args: tuple[Any, ...], output: Any) -> None:
        """Checks one op for reads. Call it after each op while `is_active` is true."""
        is_number = isinstance(output, Tensor) and output.numel() == 1 and not output.is_meta
        if op in _DECIDING:
            self._note_decision(op, args[0])
        if isinstance(output, Tensor) and output.numel() < FEW and not is_view(op):
            _mark_few_numbers(op, args, output)
        may_read = op is _CAST or op is _COPY or op is _ITEM
        if not (self._unused or is_number or may_read) or is_view(op):
            return
        inputs = tensors_in(args)
        is_float = isinstance(output, Tensor) and output.is_floating_point()
        is_looked_at = op in _GUARDS or not (is_float or mutates(op))
        was_unused = False
        for tensor in inputs:
            entry = self._unused.pop(id(storage_of(tensor)), None) if tensor.numel() == 1 else None
            if entry and is_looked_at:
                was_unused = True
                self._look(entry[0], tensor)
        if op is _ITEM and not was_unused and _is_readable(args[0]):
            self._look(self._state.site(), args[0])
        elif is_number and any(map(_is_from_data, inputs)):
            storage = storage_of(output)
            # Tag integer counts too, since they may be added to a float.
            _REDUCED.set(storage, True)
            if is_float and self._is_main_thread():
                self._unused[id(storage)] = self._state.site(), output.detach()
        elif may_read and isinstance(output, Tensor):
            # Read the source, because a non_blocking copy may not have finished.
            source = inputs[-1]
            if is_on_gpu(source) and not is_on_gpu(output) and _is_readable(source):
                self._take(self._state.site(), source)

    def _note_decision(self, op: Op, values: Tensor) -> None:
        is_dense = values.layout == torch.strided and not values.is_nested and not values.is_meta
        if is_dense and values.dtype in (torch.float32, *HALF) and values.numel() > 1:
            with unobserved():
                self._decided_on.append((self._state.site(), op, values.abs().amax()))

    def _take(self, site: Site, tensor: Tensor) -> None:
        self._record(site, tensor)
        if tensor.is_floating_point() and is_on_gpu(tensor) and self._is_main_thread():
            self.on_copy(site, tensor)

    def _look(self, site: Site, number: Tensor) -> None:
        seen = self._record(site, number)
        is_a_loss = self._state.has_begun and number.requires_grad and self._is_main_thread()
        if is_a_loss and not seen.is_finite:
            self.on_not_finite(float(seen.values))

    def _record(self, site: Site, tensor: Tensor, name: str = "") -> Observation:
        with unobserved():
            storage = storage_of(tensor)
            if tensor.numel() == 1:
                is_element = storage.nbytes() >= FEW * tensor.itemsize
                seen = replace(observe_number(float(tensor)), is_element=is_element)
            else:
                seen = observe(tensor, by_example=False)
            parts = {name: seen}
            if tensor.dim() == 1 and _STACKED.get(storage):
                numbers = enumerate(tensor.tolist())
                parts = {f"{name} element {n}".strip(): observe_number(x) for n, x in numbers}
            self.on_read(site, tensor)
            for origin in lineage.origins_of(tensor):
                if lineage.rounding_of(origin, tensor):
                    self._state.run.read_state[site] = origin
            kind = Kind.READ if _is_from_data(tensor) else Kind.COUNT
        # An FP32 run cannot know which counts the mode has rounded, so it keeps them all.
        is_exact = kind is Kind.COUNT and self._state.plan.mode.is_16_bit
        is_exact = is_exact and not _ROUNDED.get(storage)
        for part, values in parts.items():
            self._keep(site, None if is_exact else values, part or _NAMES[kind], kind)
        return seen

    def _keep(
        self, site: Site, seen: Observation | None, name: str = "", kind: Kind = Kind.READ
    ) -> None:
        """Counts the read, and keeps it unless it is None."""
        run = self._state.run
        step = self._state.step_or_before if self._is_main_thread() else None
        occurrence = self._counts[name, step, site]
        self._counts[name, step, site] += 1
        # After an overflow that the scaler will skip, a non-finite gradient norm is expected.
        if seen is None or step in run.overflowed_steps[-1:]:
            return
        if occurrence < _MOST_KEPT or not seen.is_finite:
            run.observed[Key(kind, name, step, occurrence, site)] = seen
        else:
            run.unkept_reads.add(site)

    def end_step(self) -> None:
        unused, self._unused = self._unused, {}
        decided_on, self._decided_on = self._decided_on, []
        for site, tensor in list(unused.values()):
            self._record(site, tensor)
        sizes = norms(largest for *_, largest in decided_on)
        for (site, op, _), size in zip(decided_on, sizes, strict=True):
            if math.isnan(size):
                self._keep(site, observe_number(size))
            elif math.isinf(size) and op in _TESTS_OF_INFINITY:
                self._state.note_infinity("guard", op, site)


def _mark_few_numbers(op: Op, args: tuple[Any, ...], output: Tensor) -> None:
    """Passes on the marks of a number that has been in 16 bits, and of a stack of numbers."""
    inputs = [tensor for tensor in tensors_in(args) if tensor.numel() <= output.numel()]
    storage = storage_of(output)
    if output.dtype in HALF or any(_ROUNDED.get(storage_of(tensor)) for tensor in inputs):
        _ROUNDED.set(storage, True)
    is_a_stack = op is _STACK and len(inputs) == output.numel() > 1
    if is_a_stack or any(_STACKED.get(storage_of(t)) for t in inputs if t.shape == output.shape):
        _STACKED.set(storage, True)


def _is_readable(tensor: Tensor) -> bool:
    """Whether a read of this tensor is worth comparing.

    Bytes and bools are left out, because they are a generator's state or the outcome of a branch.
    """
    with private.no_function_modes():
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:
            return False
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        has_numbers = tensor.itemsize > 1 and not (tensor.is_complex() or tensor.is_quantized)
        is_plain = is_dense and has_numbers and not private.is_functorch_wrapper(tensor)
        return is_plain and tensor.numel() > 0


def _is_from_data(tensor: Tensor) -> bool:
    """Whether the tensor may derive from data, unlike a loss scale or a step count."""
    storage = storage_of(tensor)
    is_one_of_many = isinstance(storage, UntypedStorage) and storage.nbytes() > tensor.itemsize
    is_reduced = bool(_REDUCED.get(storage))
    return is_reduced or is_one_of_many or tensor.numel() > 1 or tensor.requires_grad
