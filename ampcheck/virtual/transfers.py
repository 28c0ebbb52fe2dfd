"""Patches the parts of torch that handle devices without going through an op.

These are serialization, sharing between processes, DataParallel's copies, process groups, and the
optimizers' grouping of tensors by device.
"""

import gc
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.cuda.nccl
from torch import Tensor
from torch.multiprocessing.reductions import reduce_storage
from torch.nn.parallel import comm

from ampcheck.hooks import private
from ampcheck.hooks.isolation import derived_seed
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.virtual import streams
from ampcheck.virtual.placement import ALLOCATION, CPU, device_at, place_of
from ampcheck.virtual.signatures import replace_function
from ampcheck.virtual.state import VirtualGpu

_REDUCTIONS = "all_reduce reduce_scatter_tensor reduce_scatter_single"
_NCCL_VERSION = (2, 27, 7)
"""Code compares it with old releases, to ask whether NCCL has bfloat16, for example."""


def install(gpu: VirtualGpu, patches: Patches) -> None:
    entry = (0, _saved_location, partial(_restored, gpu))
    patches.set(*private.STORAGE_LOCATIONS, [entry, *getattr(*private.STORAGE_LOCATIONS)])
    patches.wrap(torch.UntypedStorage, "cuda", lambda _, *a, **k: _storage_cuda(gpu, *a, **k))
    ForkingPickler.register(torch.UntypedStorage, _shared_with_its_place)
    patches.callback(ForkingPickler.register, torch.UntypedStorage, reduce_storage)
    if _collector_strips_storages():
        patches.wrap(*private.SAVE, _save_keeping_places)
    make_wrapper = partial(_wrapper_on_the_cpu, getattr(*private.MAKE_WRAPPER))
    patches.set(*private.MAKE_WRAPPER, staticmethod(make_wrapper))
    _follow_dlpack(patches)
    patches.wrap(*private.GROUP_TENSORS, _grouped)
    checks = getattr(*private.CHECKPOINT_CHECKS)
    patches.set(
        *private.CHECKPOINT_CHECKS,
        {**checks, "default": partial(_as_torch_sees_it, checks["default"])},
    )
    replace_function(patches, comm, "broadcast_coalesced", _broadcast)
    replace_function(patches, comm, "scatter", _scatter)
    replace_function(patches, comm, "gather", _gather)
    replace_function(patches, comm, "reduce_add_coalesced", _reduce_add)
    patches.set(*private.SCATTER_STREAM, streams.Stream)
    if torch.distributed.is_available():
        patches.wrap(torch.distributed, "init_process_group", _gloo_for_nccl)
        patches.wrap(torch.distributed, "new_group", _group_over_gloo)
        # torch 2.9 asks for NCCL again in each mesh's group.
        patches.wrap(torch.distributed.device_mesh, "new_group", _group_over_gloo)
        for name in _REDUCTIONS.split():
            if hasattr(torch.distributed, name):
                patches.wrap(torch.distributed, name, _sum_of_multiples)
        patches.wrap(torch.distributed.Work, "get_future", _future_of)
        patches.set(torch.distributed, "is_nccl_available", lambda: True)
        patches.set(torch.cuda.nccl, "version", lambda: _NCCL_VERSION)
        patches.wrap(torch.distributed.DeviceMesh, "__init__", partial(_make_mesh, gpu))
        make_fake, draw_shard = private.dtensor_stand_ins()
        patches.set(*make_fake, _fake_on_the_cpu)
        patches.set(*draw_shard, _stream_of_shard)


def _follow_dlpack(patches: Patches) -> None:
    """A DLPack capsule says that the memory is on the CPU, so the place is noted by its address."""
    exported: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def export(original: Any, tensor: Tensor, /, **options: Any) -> Any:
        if place_of(tensor) != CPU:
            exported[tensor.data_ptr()] = tensor.untyped_storage()
        return original(tensor, **options)

    def receive(original: Any, capsule: Any) -> Tensor:
        tensor: Tensor = original(capsule)
        if allocation := ALLOCATION.get(exported.get(tensor.data_ptr())):
            ALLOCATION.set(tensor.untyped_storage(), allocation)
        return tensor

    for place in private.DLPACK_EXPORTS:
        patches.wrap(*place, export)
    patches.wrap(*private.DLPACK_IMPORT, receive)


def _wrapper_on_the_cpu(original: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Creates a wrapper subclass's tensor on the CPU. The subclass asks for the device of the
    tensor that it wraps, and autograd would abort on `cuda`.
    """

    def on_the_cpu(value: Any) -> Any:
        is_gpu = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
        return torch.device("cpu") if is_gpu else value

    with private.no_function_modes():
        return original(*map(on_the_cpu, args), **{k: on_the_cpu(v) for k, v in kwargs.items()})


def _as_torch_sees_it(describe: Any, tensor: Tensor) -> Any:
    """Describes a tensor by its real device. Checkpointing compares a description made inside an
    op, where the device is the CPU, with one made outside.
    """
    with private.no_function_modes():
        return describe(tensor)


def _saved_location(storage: Any) -> str | None:
    allocation = ALLOCATION.get(storage)
    return None if allocation is None else f"cuda:{allocation.place}"


def _shared_with_its_place(storage: Any) -> Any:
    """A tensor that is sent to another process arrives there on the same GPU, as with CUDA IPC."""
    reduced, location = reduce_storage(storage), _saved_location(storage)
    return reduced if location is None else (_received, (*reduced, location))


def _received(rebuild: Any, arguments: Any, location: str) -> Any:
    storage = rebuild(*arguments)
    for _, describe, restore in getattr(*private.STORAGE_LOCATIONS):
        if describe is _saved_location:  # The receiver has a virtual GPU too.
            restore(storage, location)
    return storage


@cache
def _collector_strips_storages() -> bool:
    """In torch 2.9, a storage that was last held by a garbage cycle loses its attributes."""
    tensor = torch.empty(1, device="cpu")
    cycle: list[Any] = [tensor.untyped_storage()]
    cycle.append(cycle)
    cycle[0].marked = True
    del cycle
    gc.collect(1)
    return not hasattr(tensor.untyped_storage(), "marked")


def _save_keeping_places(original: Any, *args: Any, **kwargs: Any) -> None:
    """Runs `torch.save`, and holds the storages until the garbage cycle that it leaves has been
    collected.
    """
    held = []

    def hold(location_tag: Any, storage: Any) -> Any:
        held.append(storage)
        return location_tag(storage)

    with Patches() as patches:
        patches.wrap(torch.serialization, "location_tag", hold)
        original(*args, **kwargs)
    gc.collect()


def _restored(gpu: VirtualGpu, storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    gpu.put_storage(storage, gpu.place_named(location) or 0)
    return storage


def _storage_cuda(gpu: VirtualGpu, storage: Any, device: Any = None, **kwargs: Any) -> Any:
    return _restored(gpu, storage.clone(), f"cuda:{gpu.place_named(device or 'cuda')}")


def _grouped(original: Any, lists: Sequence[Sequence[Any]], with_indices: bool = False) -> Any:
    """Groups tensors by their virtual device, for optimizers and gradient clipping."""
    groups = {}
    with private.no_function_modes():
        places = [place_of(tensor) for tensor in lists[0]]
        for place in dict.fromkeys(places):
            rows = [row for row, each in enumerate(places) if each == place]
            chosen = [[column[row] for row in rows] if column else [] for column in lists]
            for (device, dtype), (tensors, indices) in original(chosen, with_indices).items():
                key = device if place == CPU else device_at(place), dtype
                groups[key] = tensors, [rows[index] for index in indices]
    return groups or original(lists, with_indices)


def update_one_tensor_at_a_time(patches: Patches) -> None:
    """Turns off the optimizers' default of `foreach`, which on the CPU gives the same numbers more
    slowly.
    """
    patches.set(*private.FOREACH_DEVICES, list)


def _broadcast(tensors: Sequence[Tensor], devices: Sequence[Any]) -> list[list[Tensor]]:
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def _scatter(
    tensor: Tensor, devices: Any, chunk_sizes: Any, dim: int, streams: Any, out: Any
) -> tuple[Tensor, ...]:
    if out is not None:
        parts = tensor.split([target.shape[dim] for target in out], dim)
        return tuple(target.copy_(part) for target, part in zip(out, parts, strict=True))
    parts = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return tuple(part.to(device) for part, device in zip(parts, devices, strict=False))


def _gather(tensors: Sequence[Tensor], dim: int, destination: Any, out: Tensor | None) -> Tensor:
    target = "cpu" if destination == -1 else "cuda" if destination is None else destination
    whole = torch.cat([tensor.to(target) for tensor in tensors], dim)
    return whole if out is None else out.copy_(whole)


def _reduce_add(inputs: Sequence[Sequence[Tensor]], destination: Any) -> Any:
    destination = "cuda" if destination is None else destination
    return tuple(
        sum((copy.to(destination) for copy in copies[1:]), copies[0].to(destination))
        for copies in zip(*inputs, strict=True)
    )


def _make_mesh(gpu: VirtualGpu, original: Any, *args: Any, **kwargs: Any) -> None:
    """Lets a device mesh choose the rank's GPU, which it does only if CUDA is still unused."""
    has_used_cuda = gpu.context.current != 0 or any(each.bytes.peak for each in gpu.memories)
    with Patches() as patches:
        patches.set(torch.cuda, "is_initialized", lambda: has_used_cuda)
        original(*args, **kwargs)


def _fake_on_the_cpu(spec: Any) -> Tensor:
    """Makes DTensor's fake tensors on the CPU, because some ops would call CUDA's runtime even for
    a fake one.
    """
    meta = spec.tensor_meta
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="cpu")


@contextmanager
def _stream_of_shard(tracker: Any, spec: Any, generator: Any = None) -> Iterator[None]:
    """A DTensor's shards draw different numbers, and its replicas the same.

    CUDA's generator can skip ahead to each shard's stretch. The CPU's is seeded anew for it.
    """
    position = zip(spec.mesh.get_coordinate(), spec.placements, strict=True)
    shard = [index for index, placement in position if not placement.is_replicate()]
    with unobserved():
        seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(derived_seed(seed, f"shard {shard}", 0))
    try:
        yield
    finally:
        with unobserved():
            torch.default_generator.set_state(state)


def _gloo_for_nccl(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("device_id", None)
    return original("gloo" if backend is None or "nccl" in backend else backend, *args, **kwargs)


def _sum_of_multiples(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes NCCL's PREMUL_SUM, which gloo lacks, as a product and then a sum."""
    kinds = torch.distributed.ReduceOp
    if not any(isinstance(a, kinds) and a == kinds.PREMUL_SUM for a in (*args, *kwargs.values())):
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    _, factor = given["op"].__getstate__()
    if "input" in given:
        given["input"] = given["input"] * factor
    else:
        given["tensor"].mul_(factor)
    return original(**given | {"op": kinds.SUM})


def _future_of(original: Any, work: Any) -> Any:
    """gloo's reduce-scatter has no future. It copies its result only when it is waited for."""
    try:
        return original(work)
    except RuntimeError as error:
        if "getFuture not implemented" not in str(error):
            raise
    work.wait()
    done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    done.set_result([])
    return done


def _group_over_gloo(original: Any, *args: Any, **kwargs: Any) -> Any:
    if "nccl" in (kwargs.get("backend") or ""):
        kwargs["backend"] = "gloo"
    return original(*args, **kwargs)
