"""A rank's part of a model that FSDP has sharded, under the names that the user knows.

FSDP2 makes each weight a DTensor, and swaps in a whole one while its layer runs. FSDP1 joins a
layer's weights into one flat parameter, and cuts that wherever the ranks' shares end. Nothing here
talks to another rank, so ranks that have fallen out of step cannot hang in it.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.instrument import private
from ampcheck.instrument.patching import Patches, unobserved


@dataclass(frozen=True, kw_only=True)
class Shard:
    """What a rank holds of one weight. FSDP, and not autograd, sets its gradient."""

    is_whole: bool
    has_first_element: bool


@cache
def plain_name(name: str) -> str:
    """A module's or a weight's name as it was before the model was wrapped."""
    return private.FSDP_WRAPPERS.sub("", name).removeprefix(".")


def wrapped_names(model: nn.Module, names: tuple[str, ...]) -> list[str]:
    """The names that these modules have now. A pattern stays as it is."""
    known = {plain_name(name): name for name, _ in model.named_modules()}
    return [known.get(name, name) for name in names]


def link_gathered_weights(patches: Patches) -> None:
    """Lets `parameters_of` find the shards while FSDP2 has their whole weights in their place."""

    def gather(original: Any, weight: Any) -> None:
        original(weight)
        weight.unsharded_param._ampcheck_shard = weight.sharded_param

    patches.wrap(*private.fsdp_gathering(), gather)


def as_trained(parameter: Tensor) -> Tensor:
    """The parameter that the optimizer holds for this one."""
    return vars(parameter).get("_ampcheck_shard", parameter)


def parameters_of(module: nn.Module) -> list[Tensor]:
    return [as_trained(parameter) for parameter in module.parameters()]


def pieces_of(parameter: Tensor) -> dict[str, Tensor]:
    """The weights inside a flat parameter, by name. Any other parameter has none.

    They are views of this rank's shard, and their gradients are views of its gradient as it is now.
    """
    pieces: dict[str, Tensor] = vars(parameter).get("_ampcheck_pieces", {})
    if not pieces:
        return pieces
    with unobserved():
        values, gradient = private.flat_shard(parameter).detach(), parameter.grad
        # Inside no_sync(), the gradient is whole and not yet reduced.
        is_reduced = gradient is not None and gradient.shape == values.shape
        for piece, (_, place, _) in zip(
            pieces.values(), private.flat_layout(parameter), strict=True
        ):
            start = place.offset_in_shard or 0
            span = slice(start, start + (place.numel_in_shard or 0))
            piece.grad, piece.data = None, values[span]
            if gradient is not None and is_reduced:
                piece.grad = torch.empty_like(piece)
                piece.grad.data = gradient[span]  # This way it may have another dtype.
    return pieces


def find_shards(model: nn.Module) -> dict[str, Shard]:
    """By the weights' names. It also names the pieces of the model's flat parameters."""
    found = {}
    for name, parameter in model.named_parameters():
        if placements := getattr(weight := as_trained(parameter), "placements", None):
            position = weight.device_mesh.get_coordinate()  # type: ignore[attr-defined]
            cut = [
                n for n, each in zip(position, placements, strict=True) if not each.is_replicate()
            ]
            found[plain_name(name)] = Shard(is_whole=not cut, has_first_element=not any(cut))
    for prefix, wrapper in fsdp1_wrappers(model):
        if (flat := private.flat_parameter_of(wrapper)) is None:
            continue
        is_whole, pieces = wrapper.sharding_strategy.name == "NO_SHARD", {}
        for own_name, place, original in private.flat_layout(flat):
            name = plain_name(f"{prefix}.{own_name}")
            found[name] = Shard(
                is_whole=is_whole, has_first_element=place.intra_param_start_idx == 0
            )
            if original is None:
                with unobserved():
                    pieces[name] = flat.detach().requires_grad_(flat.requires_grad)
        flat._ampcheck_pieces = pieces
    return found


def fsdp1_wrappers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for name, module in model.named_modules():
            if isinstance(module, fsdp.FullyShardedDataParallel):
                yield name, module


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP, of either kind, manages any part of the model."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return any(isinstance(module, kinds) for module in model.modules())
