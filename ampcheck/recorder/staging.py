"""Patches that let a cluster's script build its model in one process on a laptop."""

import inspect
import json
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from wrapt import register_post_import_hook

from ampcheck.cases.launchers import AS_A_RANK
from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.integrations import huggingface
from ampcheck.recorder.folder import Job
from ampcheck.recorder.shards import policy_dtype
from ampcheck.run.batches import map_batch


def pretend_to_be_rank_0(job: Job, patches: Patches) -> None:
    """The script sees as many ranks as the job had. Their collectives do nothing."""
    size = str(job.world_size)
    os.environ.update(RANK="0", LOCAL_RANK="0", GROUP_RANK="0", WORLD_SIZE=size)
    os.environ.update(AS_A_RANK, LOCAL_WORLD_SIZE=str(job.local_world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")  # Nothing listens or connects.

    def start_group(original: Any, *args: Any, **kwargs: Any) -> None:
        original("fake", store=private.fake_store(), rank=0, world_size=job.world_size)

    def run_here(function: Callable[..., Any], args: Any = (), *_: Any, **__: Any) -> None:
        function(0, *args)

    patches.wrap(torch.distributed, "init_process_group", start_group)
    meshes = torch.distributed.device_mesh
    patches.set(meshes, "init_process_group", torch.distributed.init_process_group)
    patches.set(torch.multiprocessing, "spawn", run_here)
    patches.set(torch.multiprocessing, "start_processes", run_here)


def build_on_the_meta_device(patches: Patches) -> None:
    """Weights get shapes and no memory. Buffers and batches stay real, as the script needs them."""

    def register(original: Any, module: nn.Module, name: str, weight: Any) -> None:
        if type(weight) is nn.Parameter and not weight.is_meta:
            weight = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        original(module, name, weight)

    def convert(original: Any, module: nn.Module, change: Any, *args: Any, **kwargs: Any) -> Any:
        """`model.to(device)` and `model.half()` change only the dtype of such a weight."""

        def change_unless_meta(tensor: Tensor) -> Tensor:
            if not (tensor.is_meta and isinstance(tensor, nn.Parameter)):
                return change(tensor)
            return tensor.to(change(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype)

        return original(module, change_unless_meta, *args, **kwargs)

    huggingface.install(patches)  # transformers refuses to choose kernels for the meta device.
    patches.wrap(nn.Module, "register_parameter", register)
    patches.wrap(*private.CONVERT_TENSORS, convert)


def leave_unwrapped(patches: Patches) -> None:
    """DDP and FSDP1 copy the weights as they wrap a model, so here they only pass calls on."""
    if not torch.distributed.is_available():
        return
    from torch.distributed.fsdp import FullyShardedDataParallel

    ddp = nn.parallel.DistributedDataParallel
    for wrapper, name in (ddp, "module"), (FullyShardedDataParallel, private.FSDP1_INNER):

        def hold(self: nn.Module, module: nn.Module, *_: Any, inner: str = name, **kw: Any) -> None:
            nn.Module.__init__(self)
            setattr(self, inner, module)
            vars(self).update(mixed_precision=kw.get("mixed_precision"))

        patches.set(wrapper, "__init__", hold)
        patches.set(wrapper, "forward", lambda self, *args, **kwargs: self.module(*args, **kwargs))
        patches.set(wrapper, "no_sync", lambda self: nullcontext())
        for method in "named_parameters", "named_buffers", private.CONVERT_TENSORS[1]:
            patches.set(wrapper, method, getattr(nn.Module, method))


def unshard(model: nn.Module) -> None:
    """Takes FSDP's hooks off a model, and gives it plain weights in the dtypes of its policies.

    The weights have no values, and wait for `load_state`.
    """
    for module in model.modules():  # From the outside in, so that the nearest policy prevails.
        for hooks in private.hook_tables(module):
            for key in [key for key, hook in hooks.items() if _is_fsdps(hook)]:
                del hooks[key]
        if dtype := policy_dtype(module):
            module.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)
        is_sharded_here = dtype is not None or module is model
        plain: dict[int, nn.Parameter] = {}
        for part in module.modules() if is_sharded_here else ():
            weights, _ = private.tensor_tables(part)
            for name, weight in weights.items():
                if weight is not None:
                    kind = dtype if dtype and weight.is_floating_point() else weight.dtype
                    empty = torch.empty(weight.shape, dtype=kind, device="meta")
                    new = nn.Parameter(empty, weight.requires_grad)
                    weights[name] = plain.setdefault(id(weight), new)


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.")


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_batch(
        lambda each: each.to(dtype) if each.is_floating_point() else each, (args, kwargs)
    )


def stop_at_deepspeed(patches: Patches, play: Callable[[nn.Module], NoReturn]) -> None:
    """Hands the model to `play` in place of `deepspeed.initialize`, cast as the engine would."""

    def initialize(original: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        config = given.get("config") or given.get("config_params") or given["args"].deepspeed_config
        if not isinstance(config, dict):
            config = json.loads(Path(config).read_text(encoding="utf-8"))
        for name, dtype in ("fp16", torch.float16), ("bf16", torch.bfloat16):
            if config.get(name, {}).get("enabled") is True:
                for weight in (w for w in given["model"].parameters() if w.is_floating_point()):
                    weight.data = weight.data.to(dtype)
        play(given["model"])

    register_post_import_hook(
        lambda module: patches.wrap(module, "initialize", initialize), "deepspeed"
    )
