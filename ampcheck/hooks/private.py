"""All the private torch APIs that ampcheck relies on. No other file names any of them.

Importing this module is the start-up check. If the installed torch lacks one of these names, it
raises an `InputError` that says which, before any of the user's code has run.

Names in capitals are (owner, attribute) pairs to patch, as in `patches.wrap(*RUN_BACKWARD,
around)`.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from pkgutil import resolve_name
from threading import current_thread, main_thread
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR
from torch.utils.data import DataLoader, TensorDataset

from ampcheck.errors import InputError

OLDEST_TORCH, NEWEST_TORCH = (2, 9), (2, 16)


def torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])


def _lacking(name: str) -> InputError:
    tested = "{}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
    return InputError(
        f"torch {torch.__version__} lacks {name}, which ampcheck needs. "
        f"Install a torch from {tested}, or a newer ampcheck."
    )


def _find(path: str) -> Any:
    """Returns the object at `torch.<path>`. A colon follows a module that must be imported."""
    try:
        return resolve_name(f"torch.{path}" if ":" in path else f"torch:{path}")
    except (ImportError, AttributeError):
        raise _lacking(f"torch.{path.replace(':', '.')}") from None


def _place(path: str) -> tuple[Any, str]:
    """Returns the owner and attribute name of the object at `torch.<path>`, for patching."""
    _find(path)
    owner, name = re.split(r"[.:](?=\w+$)", path)
    return _find(f"{owner}:" if path.endswith(f":{name}") else owner), name


def _require(sample: object, attributes: str) -> None:
    """Checks that `sample` has these attributes. Use it for those that only an instance has."""
    for name in attributes.split():
        if not hasattr(sample, name):
            raise _lacking(f"{type(sample).__name__}.{name}")


# The dispatcher and its modes

DispatchKey = _find("_C.DispatchKey")
DispatchKeySet = _find("_C.DispatchKeySet")
OpOverload = _find("_ops.OpOverload")
OpOverloadPacket = _find("_ops.OpOverloadPacket")
FakeTensorMode = _find("_subclasses.FakeTensorMode")
TorchDispatchMode: Any = _find("utils._python_dispatch:TorchDispatchMode")
including_key = _find("_C._IncludeDispatchKeyGuard")
excluding_keys = _find("_C._ExcludeDispatchKeyGuard")
no_function_modes = _find("_C.DisableTorchFunction")
no_dispatch_modes = _find("_C._DisableTorchDispatch")
jit_tracer = _find("_C._get_tracing_state")
_set_tracing_state = _find("_C._set_tracing_state")
_setting_exclusion = _find("_C._SetExcludeDispatchKeyGuard")
_has_forward_gradients = _find("_C._is_fwd_grad_enabled")
_TRACER = _find("_C._dispatch_key_parse")("Tracer")
no_autocast = _find("_C._DisableAutocast")
dispatch_modes_set_aside = _find("utils._python_dispatch:_disable_current_modes")
push_dispatch_mode = _find("_C._push_on_torch_dispatch_stack")
pop_dispatch_mode = partial(_find("_C._pop_torch_dispatch_stack"), None)
push_function_mode = _find("_C._push_on_torch_function_stack")
pop_function_mode = _find("_C._pop_torch_function_stack")
count_function_modes = _find("_C._len_torch_function_stack")
has_kernel = _find("_C._dispatch_has_kernel")
has_kernel_for_key = _find("_C._dispatch_has_kernel_for_dispatch_key")
scoped_library = _find("library._scoped_library")
count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
count_function_modes = _find("_C._len_torch_function_stack")
dispatch_mode_at = _find("_C._get_dispatch_stack_at")
_get_dispatch_mode = _find("_C._get_dispatch_mode")
_FAKE_MODE = _find("_C._TorchDispatchModeKey.FAKE")
_require(torch.ops.aten.add.Tensor, "_schema _op_dk")


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode without torch's guard against torch.compile, which slows down every op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    # torch also records each mode in flags that all threads share. A thread that ends late would
    # leave them set, and torch 2.9 would then never compile again. So other threads bypass them.
    def __enter__(self) -> Self:
        if current_thread() is main_thread():
            return super().__enter__()
        push_dispatch_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        if current_thread() is main_thread():
            super().__exit__(*exception)
        else:
            pop_dispatch_mode()


def is_faking() -> bool:
    """Whether a FakeTensorMode is active."""
    return _get_dispatch_mode(_FAKE_MODE) is not None


def schema_of(op: Any) -> Any:
    return op._schema


def decomposed(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite op through torch's own decomposition."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run_shared_kernel(op: Any, *args: Any) -> Any:
    """Runs an op's device-independent kernel, so that the active modes see the ops inside it."""
    return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args)


# Tensors and autograd

RUN_BACKWARD = _place("autograd._engine_run_backward")
Generator = _find("_C.Generator")
is_view_of_another = _find("Tensor._is_view")
sparse_values = _find("Tensor._values")
is_functorch_wrapper = _find("_C._functorch.is_functorch_wrapped_tensor")
inside_functorch_wrapper = _find("_C._functorch.get_unwrapped")
in_torch_func = _find("_C._are_functorch_transforms_active")
outside_torch_func = _find("_functorch.pyfunctorch:temporarily_clear_interpreter_stack")
FUNC_GRAD = _place("_functorch.eager_transforms:grad_and_value_impl")
current_autograd_node = _find("_C._current_autograd_node")
current_graph_task = _find("_C._current_graph_task_id")
next_node_number = _find("autograd._get_sequence_nr")
tensor_text = _find("_tensor_str._str")
parse_to = _find("_C._nn._parse_to")
pack_padded_sequence = _find("_pack_padded_sequence")
pad_packed_sequence = _find("_pad_packed_sequence")
no_function_override = _find("_C._disabled_torch_function_impl")
subclasses_override = _find("_C._is_torch_function_enabled")
ragged_sizes = _find("nested._internal.nested_tensor:_tensor_symint_registry")
_require(Tensor, "_version")
_require(_find("autograd.Function._backward_cls"), "_forward_cls _sequence_nr")


def version_of(tensor: Tensor) -> int:
    """Returns the tensor's version counter, which increases with every in-place change."""
    return tensor._version


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def function_of(node: Any) -> Any:
    """Returns the `torch.autograd.Function` that created an autograd node."""
    return node._forward_cls


# Modules and data

MODULE_CALL = _place("nn.Module._call_impl")
LSTM = _place("_VF.lstm")
BatchNorm = _find("nn.modules.batchnorm._BatchNorm")
LoaderIterator = _find("utils.data.dataloader._BaseDataLoaderIter")
_IteratorWithWorkers = _find("utils.data.dataloader._MultiProcessingDataLoaderIter")
_require(_IteratorWithWorkers, "_shutdown_workers")
_require(DataLoader, "_get_iterator")
convert_tensors = _find("nn.Module._apply")
_require(nn.Module(), "_modules _parameters _buffers")
_require(
    iter(DataLoader(TensorDataset(torch.empty(0, device="cpu")), generator=Generator())),
    "_index_sampler",
)


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the dicts in which a module keeps its own parameters and its own buffers."""
    return module._parameters, module._buffers


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    module._modules = children


def inside_compiled(module: nn.Module) -> nn.Module | None:
    """Returns the module that `torch.compile` wrapped, or None if this is not such a wrapper."""
    # A TorchScript module keeps its children in a table that has no `get`.
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def new_iterator(loader: DataLoader[Any]) -> Any:
    """Returns a new iterator that the loader does not keep, even with persistent workers."""
    return loader._get_iterator()


def end_workers(iterator: Any) -> None:
    if isinstance(iterator, _IteratorWithWorkers):
        iterator._shutdown_workers()


def in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running, which turns off forward-mode AD too."""
    return not (_has_forward_gradients() or torch.is_inference_mode_enabled())


def set_jit_tracer(tracer: Any) -> None:
    # torch refuses this while the tracer's key is excluded, as it is inside an op.
    with _setting_exclusion(_TRACER, False):
        _set_tracing_state(tracer)


def worker_pids(iterator: Any) -> list[int]:
    return [worker.pid for worker in vars(iterator).get("_workers", ())]


def loader_batch_size(iterator: Any) -> int | None:
    return getattr(iterator._index_sampler, "batch_size", None)


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Returns the schedulers that a SequentialLR or a ChainedScheduler steps."""
    if not isinstance(scheduler, SequentialLR | ChainedScheduler):
        return []
    _require(scheduler, "_schedulers")
    return list(scheduler._schedulers)


# Autocast and the scaler

SCALER_FIRST_USE = _place("amp.GradScaler._lazy_init_scale_growth_tracker")
SCALER_UNSCALE = _place("amp.GradScaler._unscale_grads_")
_require(torch.autocast("cpu"), "_enabled")
_require(
    GradScaler("cpu"),
    "_enabled _init_scale _scale _growth_tracker _per_optimizer_states _found_inf_per_device",
)


def is_enabled(region: torch.autocast) -> bool:
    return bool(region._enabled)


def set_enabled(region_or_scaler: Any, enabled: bool) -> None:
    region_or_scaler._enabled = enabled


def set_initial_scale(scaler: GradScaler, scale: float) -> None:
    scaler._init_scale = scale


def show_unit_scale(scaler: GradScaler, device: torch.device) -> None:
    """Gives a disabled scaler the tensor that an enabled one has after its first use."""
    if scaler._scale is None:
        scaler._scale = torch.ones((), device=device)


def restart(scaler: GradScaler) -> None:
    """Resets a scaler, so that its next use starts from the initial scale."""
    scaler._scale = scaler._growth_tracker = None
    states = scaler._per_optimizer_states = scaler._per_optimizer_states.copy()
    states.update({key: dict(state) for key, state in states.items()})


def overflow_flags(scaler: GradScaler, optimizer: Any) -> list[Tensor]:
    """Returns one flag per device, non-zero if a gradient overflowed.

    Call it after `scaler.step`.
    """
    return list(scaler._found_inf_per_device(optimizer).values())


# FSDP. Its names are looked up lazily, because importing it takes a second.

FSDP_WRAPPERS = re.compile(r"(^|\.)_(fsdp|checkpoint)_wrapped_module(?=\.|$)")
"""Matches the parts that FSDP1 and its activation checkpointing add to module names."""


def fsdp_policy_takers() -> list[tuple[Any, str]]:
    """Returns the patch points that take a mixed-precision policy: two in FSDP2, one in FSDP1."""
    return [
        _place("distributed.fsdp._fully_shard._fsdp_state:FSDPState.init"),
        _place("distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.__init__"),
        _place("distributed.fsdp.fully_sharded_data_parallel:_init_core_state"),
    ]


def fsdp_gathering() -> tuple[Any, str]:
    """Returns the patch point where FSDP2 replaces a module's shard with the unsharded weight."""
    return _place("distributed.fsdp._fully_shard._fsdp_param:FSDPParam.to_unsharded")


def fsdp_alignment() -> tuple[Any, str]:
    """Returns the patch point that sets FSDP1's alignment of weights in a flat parameter.

    The function there maps a dtype to the number of elements to which each weight is padded.
    """
    return _place("distributed.fsdp._flat_param:_get_aligned_numel")


def dtensor_stand_ins() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """Returns two patch points in DTensor.

    The first creates the fake tensors on which DTensor tries an op. The second gives each shard its
    own range of CUDA's random stream.
    """
    return (
        _place("distributed.tensor._op_schema:_rebuild_tensor_from_dtensor_meta"),
        _place("distributed.tensor._random:OffsetBasedRNGTracker._distribute_region"),
    )


def flat_parameter_of(wrapper: Any) -> Any:
    """Returns the flat parameter that holds an FSDP1 wrapper's weights, or None if it has none."""
    _require(wrapper, "_flat_param")
    return wrapper._flat_param


def flat_layout(flat: Any) -> list[tuple[str, Any, Any]]:
    """Returns (name, position in this rank's shard, parameter) for each weight in a flat parameter.

    The original parameter is None unless `use_orig_params` is set.
    """
    _require(flat, "_fqns _shard_param_infos _params")
    originals = flat._params or [None] * len(flat._fqns)
    return list(zip(flat._fqns, flat._shard_param_infos, originals, strict=True))


def flat_shard(flat: Any) -> Tensor:
    """Returns this rank's shard of a flat parameter, even while the parameter is unsharded.

    FSDP1 sets `_local_shard` only in the first forward pass. Before that nothing has been gathered,
    so the flat parameter is itself the shard.
    """
    return vars(flat).get("_local_shard", flat)


# The recorder

count_function_modes = _find("_C._len_torch_function_stack")
push_function_mode = _find("_C._push_on_torch_function_stack")
pop_function_mode = _find("_C._pop_torch_function_stack")
_DEFAULT_DEVICE_MODES = _find("_GLOBAL_DEVICE_CONTEXT")
is_in_functorch = _find("_C._are_functorch_transforms_active")
norm_of_each = _find("_foreach_norm")
CONVERT_TENSORS = _place("nn.Module._apply")
FSDP1_INNER = "_fsdp_wrapped_module"
TOTAL_NORM = _place("nn.utils.clip_grad._get_total_norm")
_require(Tensor, "_base")
_require(nn.Module(), "_forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks")


def is_default_device_mode(mode: Any) -> bool:
    """Whether this is the mode of `torch.set_default_device`, and not of `with torch.device()`."""
    return mode is getattr(_DEFAULT_DEVICE_MODES, "device_context", None)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def never_compile_frames_of(function: Any) -> None:
    """Dynamo then starts no graph in this function, but still traces through calls of it."""
    _find("_dynamo.eval_frame:skip_code")(function.__code__)


def module_call_known_to_dynamo() -> tuple[Any, str]:
    """While `MODULE_CALL` is this function, Dynamo goes straight to a module's `forward`."""
    return _place("_dynamo.variables.nn_module:unpatched_nn_module_call_impl")


def fake_store() -> Any:
    """The store for the backend "fake", whose collectives do nothing. This also registers it."""
    return _find("testing._internal.distributed.fake_pg:FakeStore")()


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Returns the dicts of a module's hooks, on its forward and on its backward pass."""
    forward = [module._forward_pre_hooks, module._forward_hooks]
    return [*forward, module._backward_pre_hooks, module._backward_hooks]


def has_global_module_hooks() -> bool:
    names = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
    return any(_find(f"nn.modules.module._global_{name}") for name in names)


def leave_uncompiled(module: nn.Module) -> None:
    """Undoes `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)


def function_before_compiling(function: Any) -> Any:
    """Returns the function that `torch.compile` was given, or else this one."""
    return getattr(function, "__dict__", {}).get("_torchdynamo_orig_callable", function)


def flat_shapes(flat: Any) -> list[torch.Size]:
    """Returns the shape of each weight in an FSDP1 flat parameter."""
    _require(flat, "_shapes")
    return list(flat._shapes)


def fsdp2_policy(module: Any) -> Any:
    """Returns the mixed-precision policy of a module that `fully_shard` was applied to."""
    _require(module, "_get_fsdp_state")
    _require(module._get_fsdp_state(), "_mp_policy")
    return module._get_fsdp_state()._mp_policy


def current_scale(scaler: GradScaler) -> Tensor | None:
    """The tensor by which the scaler multiplies a loss. Unlike `get_scale`, it does not wait."""
    return scaler._scale if scaler.is_enabled() else None


# Global switches

SET_MATH_ATTENTION = _place("_C._set_sdp_use_math")
get_fp32_precision = _find("_C._get_fp32_precision_getter")
set_fp32_precision = _find("_C._set_fp32_precision_setter")
_find("backends.cudnn.conv")


def _switch(name: str) -> tuple[Any, Any]:
    return _find(f"_C._get_{name}"), _find(f"_C._set_{name}")


get_cudnn_tf32, set_cudnn_tf32 = _switch("cudnn_allow_tf32")
get_cublas_tf32, set_cublas_tf32 = _switch("cublas_allow_tf32")
get_onednn, set_onednn = _switch("mkldnn_enabled")
library_switches = [
    _switch("cudnn_enabled"),
    _switch("cudnn_benchmark"),
    _switch("cudnn_deterministic"),
    _switch("cublas_allow_fp16_accumulation"),
]
_DEFAULT_DEVICE = _place("utils._device:CURRENT_DEVICE")
_bf16_instructions = _find("cpu._is_avx512_bf16_supported"), _find("cpu._is_amx_tile_supported")


def default_device() -> torch.device | None:
    """Returns the device that was last passed to `torch.set_default_device`."""
    return getattr(*_DEFAULT_DEVICE)


def set_default_device(device: torch.device | str | None) -> None:
    """Calls `torch.set_default_device`, and leaves no trace of it if the device is None."""
    torch.set_default_device(device)
    if device is None:  # torch 2.9 stores the None, and `get_default_device` then raises.
        vars(_DEFAULT_DEVICE_MODES).pop("device_context", None)


_BUILT_WITH_CUDA = _find("_C._has_cuda")


def clear_cublas_workspaces() -> None:
    """Frees cuBLAS's workspaces.

    The function is looked up here because only CUDA builds have it.
    """
    if _BUILT_WITH_CUDA:
        _find("_C._cuda_clearCublasWorkspaces")()


def cpu_has_bf16() -> bool:
    """Whether the CPU has bfloat16 instructions.

    Without them, bfloat16 matmuls are many times slower than FP32.
    """
    return any(is_supported() for is_supported in _bf16_instructions)


# What the virtual GPU replaces

COMPILER_MODULE = "torch._dynamo"
tensor_constructors = _find("utils._device:_device_constructors")
device_index = _find("cuda._get_device_index")
CUDA_IS_STARTED = _place("cuda._initialized")
GET_ACCELERATOR = _place("_C._get_accelerator")
GET_DEVICE = _place("_C._accelerator_getDeviceIndex")
EXCHANGE_DEVICE = [
    _place("cuda._exchange_device"),
    _place("cuda._maybe_exchange_device"),
    _place("_C._accelerator_setDeviceIndex"),
    _place("_C._accelerator_exchangeDevice"),
    _place("_C._accelerator_maybeExchangeDevice"),
]
DRIVER_CALLS = [
    _place("cuda._lazy_init"),
    _place("_C._accelerator_synchronizeDevice"),
    # Scripts call these two, and ampcheck works without them.
    (_find("cuda.memory"), "_record_memory_history"),
    (_find("cuda.memory"), "_set_allocator_settings"),
    (_find("_C"), "_cuda_clearCublasWorkspaces"),  # Only CUDA builds have it, and need it.
]
RAW_STREAM = _find("_C"), "_cuda_getCurrentRawStream"  # Only CUDA builds have it.
HAS_TRITON = _place("utils._triton:has_triton")
STORAGE_LOCATIONS = _place("serialization._package_registry")
MAKE_WRAPPER = _place("Tensor._make_wrapper_subclass")
SAVE = _place("serialization._save")
OPEN_ZIP_WRITER = _place("serialization._open_zipfile_writer")
MAKE_FAKE = _place("_subclasses.fake_tensor:FakeTensorConverter.from_real_tensor")
DLPACK_EXPORTS = [
    _place("_C._to_dlpack"),
    _place("_C._to_dlpack_versioned"),
    _place("utils.dlpack:to_dlpack"),
    (torch, "to_dlpack"),
]
DLPACK_IMPORT = _place("_C._from_dlpack")
GROUP_TENSORS = _place("_C._group_tensors_by_device_and_dtype")
FOREACH_DEVICES = _place("optim.optimizer:_get_foreach_kernels_supported_devices")
GATHER_FOR_ADAM = _place("optim.Adam._init_group")
CHECKPOINT_CHECKS = _place("utils.checkpoint:_allowed_determinism_checks_to_fns")
SCATTER_STREAM = _place("nn.parallel._functions._get_stream")


def compiler_switches() -> list[tuple[Any, str]]:
    """Returns the patch points where Dynamo turns off, turns a compiler on, and chooses it.

    They are looked up lazily, because importing Dynamo takes a second.
    """
    names = "set_eval_frame", "_maybe_set_eval_frame", "_callback_from_stance"
    return [_place(f"_dynamo.eval_frame:{name}") for name in names]


def known_devices() -> tuple[Any, str]:
    """Returns the patch point where Dynamo caches the properties of the first GPUs that it sees."""
    return _place("_dynamo.device_interface:caching_worker_device_properties")


class CompilerParts(NamedTuple):
    """The functions and settings of torch.compile that ampcheck uses."""

    reset: Callable[[], None]
    skip_package: Callable[[str], None]
    always_traced: Callable[[Callable[..., Any]], Callable[..., Any]]
    count_graphs: Callable[[], int]
    autograd_settings: Any
    inductor_settings: Any


@cache
def compiler_parts() -> CompilerParts:
    counters = _find("_dynamo.utils:counters")
    return CompilerParts(
        reset=torch.compiler.reset,
        skip_package=cache(_find("_dynamo.trace_rules:add")),
        always_traced=_find("_dynamo:dont_skip_tracing"),
        count_graphs=lambda: counters["stats"]["unique_graphs"],
        autograd_settings=_find("_functorch.config:"),
        inductor_settings=_find("_inductor.config:"),
    )


def flex_attention_parts() -> tuple[Any, Any, tuple[Any, str], tuple[Any, str]]:
    """Returns the private parts of FlexAttention.

    They are its operator, that operator's plain torch implementation, the flag that stops it from
    compiling, and the function with which it indexes tensors that a `score_mod` captured.
    """
    return (
        _find("_higher_order_ops.flex_attention:flex_attention"),
        _find("_higher_order_ops.flex_attention:math_attention"),
        _place("nn.attention.flex_attention:_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"),
        _place("_dynamo._trace_wrapped_higher_order_op:mod_index"),
    )
