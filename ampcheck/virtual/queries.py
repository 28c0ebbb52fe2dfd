"""Answers the queries of `torch.cuda` and `torch.accelerator` from the GPU's profile."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from itertools import product
from typing import Any

import torch

from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.virtual import streams
from ampcheck.virtual.limits import NotSimulated
from ampcheck.virtual.memory import Memory
from ampcheck.virtual.signatures import replace_function
from ampcheck.virtual.state import VirtualGpu

_LEGACY_TYPES = "Bool Byte Char Short Int Long Half BFloat16 Float Double"
_MARKERS = "range_push range_pop range_start range_end mark"


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class Properties:
    """The result of `torch.cuda.get_device_properties`. A fact counts as consulted only when the
    code reads it.
    """

    is_virtual = True
    """Keeps ampcheck's own detection from taking this for a real GPU."""
    warp_size = 32
    max_threads_per_multi_processor = 2048
    # Typical of recent cards: the profiles do not give these.
    clock_rate = 1_500_000
    L2_cache_size = 6 * 2**20
    shared_memory_per_block = 48 * 2**10
    shared_memory_per_multiprocessor = shared_memory_per_block_optin = 64 * 2**10
    regs_per_multiprocessor = 64 * 2**10
    is_integrated = is_multi_gpu_board = 0

    def __init__(self, gpu: VirtualGpu, index: int) -> None:
        self._gpu = gpu
        self.uuid = f"00000000-0000-0000-0000-{index:012}"

    name = gcnArchName = property(lambda self: self._gpu.consult("device_name"))
    major = property(lambda self: self._gpu.consult("capability")[0])
    minor = property(lambda self: self._gpu.consult("capability")[1])
    total_memory = property(lambda self: self._gpu.consult("memory_bytes"))
    multi_processor_count = property(lambda self: self._gpu.consult("multiprocessors"))
    # Only their product is known: the bandwidth, from kHz and bits at double data rate.
    memory_bus_width = 400
    memory_clock_rate = property(lambda self: round(self._gpu.consult("bandwidth_gb_s") * 10_000))

    def __repr__(self) -> str:
        return f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor})"


class _Runtime:
    """The result of `torch.cuda.cudart()`, which scripts use to tell Nsight when to record."""

    cudaProfilerStart = cudaProfilerStop = staticmethod(lambda: 0)

    def __getattr__(self, name: str) -> Any:
        raise NotSimulated("a call to the CUDA driver")


class Queries:
    """Replaces the functions of torch that would ask the CUDA driver."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self.gpu = gpu
        self._default_streams = cache(streams.Stream)

    def install(self, patches: Patches) -> None:
        owners: list[Any]
        for owners, answers in (
            ([torch.cuda], self._devices() | self._streams()),
            ([torch.cuda, torch.cuda.random], _random()),
            ([torch.cuda, torch.cuda.memory], self._memory()),
            ([torch.cuda, torch.cuda.graphs], {"is_current_stream_capturing": lambda: False}),
            ([torch.accelerator], self._accelerator() | self._streams()),
            ([torch.accelerator, torch.accelerator.memory], self._memory()),
            ([torch.accelerator, torch.accelerator.memory], _accelerator_statistics()),
            ([torch.cuda.nvtx], dict.fromkeys(_MARKERS.split(), lambda: None)),
            ([torch.cuda.profiler], dict.fromkeys(["start", "stop"], lambda: None)),
            ([torch.cuda.amp.common], {"amp_definitely_not_available": lambda: False}),
            ([torch.backends.cuda], {"is_built": lambda: True}),
            ([torch.backends.cudnn], self._cudnn()),
        ):
            for owner, name in product(owners, answers):
                replace_function(patches, owner, name, answers[name])
        for owners, objects in (
            ([torch.cuda], _legacy_types()),
            ([torch.cuda, torch.cuda.streams], {"Stream": streams.Stream, "Event": streams.Event}),
            ([torch.cuda], {"default_generators": (torch.default_generator,) * self.gpu.count}),
            ([torch.autograd.profiler.emit_nvtx], {"__enter__": _nothing, "__exit__": _nothing}),
            ([torch.Tensor], {"record_stream": _nothing}),
            ([torch], {"Generator": streams.Generator}),
        ):
            for owner, name in product(owners, objects):
                patches.set(owner, name, objects[name])
        patches.callback(streams.CURRENT.streams.clear)
        patches.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
        self._install_internals(patches)

    def index(self, device: Any = None) -> int:
        place = self.gpu.place_named("cuda" if device is None else getattr(device, "idx", device))
        if place is None or place < 0:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        return place

    def exchange(self, device: Any) -> int:
        before = self.gpu.context.current
        if device == -1:
            return -1
        self.gpu.context.current = self.index(device)
        return before

    def _devices(self) -> dict[str, Any]:
        gpu = self.gpu
        return {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "init": lambda: None,
            "synchronize": lambda: None,
            "ipc_collect": lambda: None,
            "set_sync_debug_mode": lambda: None,
            "get_sync_debug_mode": lambda: 0,
            "cudart": _Runtime,
            "device_count": lambda: gpu.count,
            "current_device": lambda: self.index(),
            "set_device": lambda device: _nothing(self.exchange(device)),
            "can_device_access_peer": lambda: True,
            "get_device_properties": lambda device: Properties(gpu, self.index(device)),
            "get_arch_list": lambda: ["sm_{}{}".format(*gpu.consult("capability"))],
            "is_bf16_supported": lambda including_emulation: (
                including_emulation or gpu.consult("has_tf32")
            ),
            "is_tf32_supported": lambda: gpu.consult("has_tf32"),
        }

    def _streams(self) -> dict[str, Any]:
        """Every op runs at once, so the current stream is only remembered for those who ask."""

        def default_stream(device: Any) -> streams.Stream:
            return self._default_streams(self.index(device))

        def current_stream(device: Any) -> streams.Stream:
            return streams.CURRENT.streams.get(self.index(device)) or default_stream(device)

        def set_stream(stream: Any) -> None:
            if stream is not None:
                streams.CURRENT.streams[stream.device_index] = stream

        return {
            "current_stream": current_stream,
            "default_stream": default_stream,
            "set_stream": set_stream,
            "stream": lambda stream: stream or nullcontext(),
        }

    def _memory_of(self, device: Any = None) -> Memory:
        return self.gpu.memories[self.index(device)]

    def _memory(self) -> dict[str, Any]:
        memory_of = self._memory_of

        def free_and_total(device: Any) -> tuple[int, int]:
            total = self.gpu.consult("memory_bytes")
            return max(0, total - memory_of(device).bytes.current), total

        def set_fraction(fraction: float, device: Any) -> None:
            memory_of(device).fraction = fraction

        return {
            "memory_stats_as_nested_dict": lambda device: memory_of(device).statistics(),
            "reset_peak_memory_stats": lambda device: memory_of(device).reset_peaks(),
            "reset_accumulated_memory_stats": lambda device: memory_of(device).reset_totals(),
            "mem_get_info": free_and_total,
            "get_memory_info": free_and_total,
            "get_allocator_backend": lambda: "native",
            "set_per_process_memory_fraction": set_fraction,
            "get_per_process_memory_fraction": lambda device: memory_of(device).fraction,
            "empty_cache": lambda: None,
            "empty_host_cache": lambda: None,
        }

    def _accelerator(self) -> dict[str, Any]:
        return {
            "is_available": lambda: True,
            "device_count": lambda: self.gpu.count,
            "current_accelerator": lambda: torch.device("cuda"),
        }

    def _install_internals(self, patches: Patches) -> None:
        """Replaces the private functions that torch's own Python code calls."""
        patches.set(*private.CUDA_IS_STARTED, True)
        patches.set(*private.GET_ACCELERATOR, _always(torch.device("cuda")))
        patches.set(*private.GET_DEVICE, self.index)
        for place in private.EXCHANGE_DEVICE:
            patches.set(*place, self.exchange)
        for place in private.DRIVER_CALLS:
            patches.set(*place, _nothing)

    def _cudnn(self) -> dict[str, Any]:
        def version() -> int:
            major, minor, patch = self.gpu.consult("cudnn")
            return int(major * (10000 if major >= 9 else 1000) + minor * 100 + patch)

        # RNNs ask is_acceptable before they hand their weights to cuDNN for flattening.
        return {"version": version, "is_available": lambda: True, "is_acceptable": lambda: False}


def _accelerator_statistics() -> dict[str, Any]:
    return {"memory_stats": lambda device: torch.cuda.memory_stats(device)}


def _legacy_types() -> dict[str, Any]:
    return {f"{name}Tensor": _legacy_type(f"{name}Tensor") for name in _LEGACY_TYPES.split()}


def _legacy_type(name: str) -> type:
    on_cpu = getattr(torch, name)

    class OnGpu(type):
        def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
            return on_cpu(*args, **kwargs).cuda(device)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, on_cpu) and bool(instance.is_cuda)

    return OnGpu(name, (), {"__module__": "torch.cuda", "dtype": on_cpu.dtype, "is_cuda": True})


def _set_default_tensor_type(original: Any, t: Any) -> None:
    """The old way to choose both the default dtype and the default device."""
    name = t if isinstance(t, str) else f"{t.__module__}.{t.__name__}"
    original(name.replace(".cuda.", "."))
    private.set_default_device("cuda" if ".cuda." in name else None)


def _random() -> dict[str, Any]:
    """The random functions of `torch.cuda`. The virtual GPU draws from the CPU's generator."""
    generator = torch.default_generator

    def set_state(state: torch.Tensor) -> None:
        if state.numel() == generator.get_state().numel():
            generator.set_state(state)
        else:
            warnings.warn("The virtual GPU cannot use a real GPU's random state.", stacklevel=2)

    def manual_seed(seed: int) -> None:
        generator.manual_seed(int(seed))

    return {
        "get_rng_state": lambda: generator.get_state(),
        "set_rng_state": set_state,
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "seed": lambda: None,
        "seed_all": lambda: None,
        "initial_seed": lambda: generator.initial_seed(),
    }
