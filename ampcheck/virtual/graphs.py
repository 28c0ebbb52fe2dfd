"""CUDA graphs on the virtual GPU: a replay runs the captured ops again, on the same tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ampcheck.hooks import events, private
from ampcheck.hooks.ops import (
    Op,
    OpMode,
    aten,
    is_view,
    makes_new_tensors,
    mapped,
    outputs_of,
    pass_on,
    storage_of,
    written,
)
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.virtual.placement import CPU, place_of

Action = Callable[[], object]


class _Capture(OpMode):
    """Notes the ops that run inside it, and what is needed to undo their writes.

    A real capture computes nothing. This one has to, so that its results exist.
    """

    def __init__(self) -> None:
        super().__init__()
        self.actions: list[Action] = []
        self._updates_under_way = 0
        self._storages: dict[int, Any] = {}
        """The storages that were made in the capture."""
        self._before: list[tuple[Tensor, Tensor]] = []

    def install(self, patches: Patches) -> None:
        patches.callback(self._undo)
        patches.enter_context(register_optimizer_step_pre_hook(self._before_update))
        patches.enter_context(register_optimizer_step_post_hook(self._after_update))
        events.BACKWARD.subscribe(patches, events.HookOrder.CAPTURE, self._backward)
        patches.wrap(torch.UntypedStorage, "resize_", self._resize)  # FSDP frees its weights so.
        for owner in torch.cuda, torch.cuda.graphs:
            patches.set(owner, "is_current_stream_capturing", lambda: True)
        patches.enter_context(self)

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        waits_for_the_gpu = op is aten._local_scalar_dense.default and place_of(args[0]) != CPU
        if waits_for_the_gpu and not self._updates_under_way:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if is_view(op) or op.namespace == "profiler":
            return pass_on(op, args, kwargs)
        with unobserved():
            for tensor in written(op, args, kwargs):
                if id(storage_of(tensor)) not in self._storages:
                    self._before.append((tensor.data, tensor.clone()))
        result = pass_on(op, args, kwargs)
        outputs = outputs_of(result) if makes_new_tensors(op) else []
        self._storages |= {id(storage): storage for storage in map(storage_of, outputs)}
        if not self._updates_under_way:
            with unobserved():  # A graph knows addresses, and nothing of autograd.
                fixed = mapped(lambda tensor: tensor.data, (args, kwargs, outputs))
            self.actions.append(partial(_run_again, op, *fixed))
        return result

    def _undo(self) -> None:
        with unobserved():
            for tensor, values in reversed(self._before):
                if storage_of(tensor).nbytes():
                    tensor.copy_(values)
        self._before.clear()

    def _resize(self, original: Any, storage: Any, size: int) -> Any:
        self.actions.append(partial(original, storage, size))
        return original(storage, size)

    # A replay shows its backward passes and its updates as such, since steps are found by them.

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        outer, self.actions = self.actions, []
        try:
            return original(*args, **kwargs)
        finally:
            replay = partial(_run_all, self.actions)
            outer.append(partial(events.BACKWARD.call_in_place_of_it, replay, *args, **kwargs))
            self.actions = outer

    def _before_update(self, optimizer: Optimizer, *arguments: Any) -> None:
        if not self._updates_under_way:
            rates = [group["lr"] for group in optimizer.param_groups]
            self.actions.append(partial(_update, optimizer, rates))
        self._updates_under_way += 1

    def _after_update(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._updates_under_way -= 1


def _run_again(op: Op, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
    with torch.no_grad(), private.no_autocast():
        result = op(*args, **kwargs)
        for each in result if isinstance(result, tuple) else [result]:
            if op.namespace == "c10d" and isinstance(each, torch.ScriptObject):
                torch.distributed.Work.unbox(each).wait()
        for output, values in zip(outputs, outputs_of(result), strict=False):
            if output is not values:
                output.copy_(values)


def _run_all(actions: list[Action], *ignored: Any, **also_ignored: Any) -> None:
    for action in actions:
        action()


def _update(optimizer: Optimizer, rates: list[Any]) -> None:
    """A learning rate that is a number is part of the graph, so a scheduler cannot change it."""
    current = [group["lr"] for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    optimizer.step()
    for group, rate in zip(optimizer.param_groups, current, strict=True):
        group["lr"] = rate


class CUDAGraph:
    """Replaces `torch.cuda.CUDAGraph`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._capture: _Capture | None = None
        self._patches = Patches()

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self._capture = _Capture()
        self._capture.install(self._patches)

    def capture_end(self) -> None:
        self._patches.close()

    def replay(self) -> None:
        if self._capture is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        _run_all(self._capture.actions)

    def reset(self) -> None:
        self._capture = None

    def pool(self) -> tuple[int, int]:
        return graph_pool_handle()

    def instantiate(self) -> None: ...
    def register_generator_state(self, generator: Any) -> None: ...


class graph:
    """Replaces `torch.cuda.graph`."""

    def __init__(self, cuda_graph: CUDAGraph, *args: Any, **kwargs: Any) -> None:
        self._graph = cuda_graph

    def __enter__(self) -> None:
        self._graph.capture_begin()

    def __exit__(self, *exception: object) -> None:
        self._graph.capture_end()


def graph_pool_handle() -> tuple[int, int]:
    return 0, 0


def make_graphed_callables(callables: Any, *args: Any, **kwargs: Any) -> Any:
    """Graphed callables compute what the plain ones do."""
    return callables


def install(patches: Patches) -> None:
    for owner in torch.cuda, torch.cuda.graphs:
        for each in CUDAGraph, graph, graph_pool_handle, make_graphed_callables:
            patches.set(owner, each.__name__, each)
