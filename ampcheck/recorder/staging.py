"""Patches that let a cluster's script build its model in one process on a laptop."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.integrations import huggingface
from ampcheck.recorder.folder import Job


def pretend_to_be_rank_0(job: Job, patches: Patches) -> None:
    """The script sees as many ranks as the job had. Their collectives do nothing."""
    size = str(job.world_size)
    os.environ.update(RANK="0", LOCAL_RANK="0", GROUP_RANK="0", WORLD_SIZE=size)
    os.environ.update(LOCAL_WORLD_SIZE=str(job.local_world_size), TORCHELASTIC_RUN_ID="ampcheck")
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
    if torch.distributed.is_available():
        _leave_unwrapped(patches)


def _leave_unwrapped(patches: Patches) -> None:
    """DDP and FSDP1 copy the weights as they wrap a model, so here they only pass calls on."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    ddp = nn.parallel.DistributedDataParallel
    for wrapper, name in (ddp, "module"), (FullyShardedDataParallel, private.FSDP1_INNER):

        def hold(self: nn.Module, module: nn.Module, *_: Any, inner: str = name, **__: Any) -> None:
            nn.Module.__init__(self)
            self.add_module(inner, module)
            vars(self).update(require_backward_grad_sync=True)

        patches.set(wrapper, "__init__", hold)
        patches.set(wrapper, "forward", lambda self, *args, **kwargs: self.module(*args, **kwargs))
