"""FSDP: a rank's part of a sharded model, and mixed-precision policies that follow the mode.

FSDP2 makes each weight a DTensor, and swaps in a whole one while its layer runs. FSDP1 joins a
layer's weights into one flat parameter, and cuts that wherever the ranks' shares end. Nothing here
talks to another rank, so ranks that have fallen out of step cannot hang in it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.ops import HALF
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site, user_site
from ampcheck.hooks.tags import Tag

INPUTS, BUFFERS, REDUCTION, ACCUMULATION = "inputs", "buffers", "reduction", "accumulation"
"""What a mixed-precision policy may round beside the weights. A plan can leave each in FP32."""

_SHARD = Tag[Tensor]("shard")
_PIECES = Tag[dict[str, Tensor]]("pieces")
_DTYPES = ("param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype")
_INPUT_SWITCHES = ("cast_forward_inputs", "cast_root_forward_inputs")

_ALIGNMENT = 8
"""FSDP1 pads each weight to 16 bytes, which is this many 16-bit elements. FP32 gets the same
padding here, or the ranks' shares would end at other elements and could not be compared."""


@dataclass(kw_only=True)
class Sharding:
    """How the model was spread over the ranks. It stays empty without FSDP."""

    shards: set[str] = field(default_factory=set)
    """The weights of which a rank holds only a part."""
    is_fsdp1: bool = False
    policy: Site | None = None
    """Where a policy was applied that makes the model compute in 16 bits."""
    casts: dict[str, Site] = field(default_factory=dict)
    """What else the policies round, and where that was first asked for."""
    has_local_scaler: bool = False
    """Whether a scaler looked for overflows in this rank's shards alone."""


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
        _SHARD.set(weight.unsharded_param, weight.sharded_param)

    patches.wrap(*private.fsdp_gathering(), gather)


def as_trained(parameter: Tensor) -> Tensor:
    """The parameter that the optimizer holds for this one."""
    shard = _SHARD.get(parameter)
    return parameter if shard is None else shard


def parameters_of(module: nn.Module) -> list[Tensor]:
    return [as_trained(parameter) for parameter in module.parameters()]


def pieces_of(parameter: Tensor) -> dict[str, Tensor]:
    """The weights inside a flat parameter, by name. Any other parameter has none.

    They are views of this rank's shard, and their gradients are views of its gradient as it is now.
    """
    pieces = _PIECES.get(parameter) or {}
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
        _PIECES.set(flat, pieces)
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


@dataclass
class Policies:
    """Changes each policy as FSDP receives it, and records what it rounds.

    The user's own policy objects stay as they are, and one that is never applied is not seen.
    """

    dtype: torch.dtype | None
    """What each 16-bit dtype becomes. None leaves it as written."""
    on_compute: Callable[[torch.dtype], None]
    """Told of each 16-bit `param_dtype`, as it was written."""
    without_casts: tuple[str, ...] = ()
    seen: Sharding = field(default_factory=Sharding)

    def install(self, patches: Patches) -> None:
        if not torch.distributed.is_available():
            return
        # Late, since it takes a second. A run has paid that already, for torch.compile's switch.
        from torch.distributed import fsdp

        def take(original: Any, *args: Any, **kwargs: Any) -> Any:
            def imposed(value: Any) -> Any:
                is_policy = isinstance(value, (fsdp.MixedPrecision, fsdp.MixedPrecisionPolicy))
                return self._imposed(value) if is_policy else value

            return original(*map(imposed, args), **{k: imposed(v) for k, v in kwargs.items()})

        for place in private.fsdp_policy_takers():
            patches.wrap(*place, take)
        patches.wrap(fsdp.FullyShardedDataParallel, "no_sync", self._no_sync)
        patches.set(*private.fsdp_alignment(), lambda unsharded_dtype: _ALIGNMENT)
        link_gathered_weights(patches)

    def _imposed(self, written: Any) -> Any:
        if written.param_dtype in HALF:
            self.on_compute(written.param_dtype)
        changes: dict[str, Any] = {
            name: self.dtype for name in _DTYPES if self.dtype and getattr(written, name, 0) in HALF
        }
        if INPUTS in self.without_casts:
            changes |= {name: False for name in _INPUT_SWITCHES if hasattr(written, name)}
        if BUFFERS in self.without_casts and hasattr(written, "buffer_dtype"):
            changes["buffer_dtype"] = None
        if REDUCTION in self.without_casts:
            changes["reduce_dtype"] = torch.float32
        policy = replace(written, **changes)
        self._note(policy)
        return policy

    def _note(self, policy: Any) -> None:
        computes = policy.param_dtype in HALF
        if computes:
            self.seen.policy = self.seen.policy or user_site()
        rounds = {
            INPUTS: computes and any(getattr(policy, name, False) for name in _INPUT_SWITCHES),
            BUFFERS: getattr(policy, "buffer_dtype", None) in HALF,
            REDUCTION: _reduce_dtype(policy) in HALF,
        }
        for cast in filter(rounds.get, rounds):
            self.seen.casts.setdefault(cast, user_site())

    def _no_sync(self, original: Any, model: Any) -> Any:
        """FSDP1 adds up gradients in `param_dtype` there, whatever `reduce_dtype` is."""
        if ACCUMULATION in self.without_casts:
            return nullcontext()
        if self.seen.policy:
            self.seen.casts.setdefault(ACCUMULATION, user_site())
        return original(model)


def _reduce_dtype(policy: Any) -> torch.dtype | None:
    """Where none is given, FSDP2 reduces in the weights' own dtype from torch 2.15 on."""
    is_fsdp2 = not hasattr(policy, "buffer_dtype")
    if is_fsdp2 and private.torch_release() >= (2, 15):
        return policy.reduce_dtype
    return policy.reduce_dtype or policy.param_dtype
