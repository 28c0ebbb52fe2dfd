"""The two ways in which a module's ranks share its model: DDP and FSDP2."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ampcheck.errors import InputError
from ampcheck.hardware.modes import Mode
from ampcheck.hooks import private
from ampcheck.run.precision import dtype_of


class _Wrapper(DistributedDataParallel):
    def __getattr__(self, name: str) -> Any:
        """Forwards to the model, so that `model.encoder` works as it does without DDP."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def replicated(model: nn.Module) -> nn.Module:
    """Wraps the model in DDP, or each of its networks if it is only a container."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return model
    if _can_be_called(model):
        return _Wrapper(model, find_unused_parameters=True)
    container = copy.copy(model)
    private.set_children(
        container, {name: replicated(part) for name, part in model.named_children()}
    )
    return container


def sharded(model: nn.Module, mode: Mode, device: torch.device) -> nn.Module:
    """Shards each layer of a ModuleList and then the rest, as FSDP2's users do by hand.

    The policy computes in the mode's dtype and reduces in FP32. The model's outputs are FP32, so
    that the loss is, as under autocast.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if mode.master_weights:
        raise InputError(
            f'With sharding = "fsdp", the shards are the master weights, so {mode.name} is the '
            "mode fp16. Check that one."
        )
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    dtype = dtype_of(mode) if mode.autocast else None
    layer_policy = MixedPrecisionPolicy(dtype, dtype and torch.float32)
    root_policy = MixedPrecisionPolicy(dtype, dtype and torch.float32, dtype and torch.float32)
    for network in _networks(model):
        for module in network.modules():
            # Its running statistics are FP32, and the kernel wants its weights to match them.
            if isinstance(module, private.BatchNorm) and module is not network:
                fully_shard(module, mesh=mesh)
        for layer in _layers(network):
            fully_shard(layer, mesh=mesh, mp_policy=layer_policy)
        fully_shard(network, mesh=mesh, mp_policy=root_policy)
    return model


def _networks(model: nn.Module) -> list[nn.Module]:
    if _can_be_called(model):
        return [model]
    return [network for part in model.children() for network in _networks(part)]


def _layers(network: nn.Module) -> list[nn.Module]:
    """Returns the layers to shard, inner ones first.

    A layer that shares a weight with another is left for the network to shard.
    """
    uses = Counter(id(p) for _, p in network.named_parameters(remove_duplicate=False))
    lists = [module for module in network.modules() if isinstance(module, nn.ModuleList)]
    return [
        layer
        for layers in reversed(lists)
        for layer in layers
        if _can_be_called(layer)
        and not isinstance(layer, private.BatchNorm)
        and {uses[id(parameter)] for parameter in layer.parameters()} == {1}
    ]
