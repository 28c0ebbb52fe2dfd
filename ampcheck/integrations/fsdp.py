"""FSDP support: finds each rank's shards, and makes mixed-precision policies follow the mode.

FSDP2 makes each weight a DTensor, and swaps in the unsharded weight while its layer runs. FSDP1
joins a layer's weights into one flat parameter and splits that evenly among the ranks. Nothing here
communicates with another rank, so it cannot hang when ranks are out of step.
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
from ampcheck.integrations.trained import TRAINED_AS, as_trained

INPUTS, BUFFERS, REDUCTION, ACCUMULATION = "inputs", "buffers", "reduction", "accumulation"
"""What a mixed-precision policy may round besides the weights. A plan can keep each in FP32."""

_PIECES = Tag[dict[str, Tensor]]("pieces")
_DTYPES = ("param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype")
_INPUT_SWITCHES = ("cast_forward_inputs", "cast_root_forward_inputs")

_ALIGNMENT = 8
"""The number of elements to which FSDP1 pads each weight: 16 bytes of a 16-bit dtype.

FP32 runs get the same padding, or their shards would cover other elements and could not be
compared.
"""


@dataclass(kw_only=True)
class Sharding:
    """A record of how FSDP sharded the model and what its policies round.

    It is empty without FSDP.
    """

    shards: set[str] = field(default_factory=set)
    """The names of the weights of which a rank holds only a part."""
    is_fsdp1: bool = False
    policy: Site | None = None
    """The site that applied a policy with a 16-bit `param_dtype`, if any."""
    casts: dict[str, Site] = field(default_factory=dict)
    """What else the policies round, such as `REDUCTION`, with the first site that asked for it."""
    has_local_scaler: bool = False
    """Whether a GradScaler checked only this rank's shards for overflow."""


@dataclass(frozen=True, kw_only=True)
class Shard:
    """The part of one weight that a rank holds.

    Its gradient is set by FSDP rather than autograd.
    """

    is_whole: bool
    has_first_element: bool


@cache
def plain_name(name: str) -> str:
    """Returns the name that a module or weight had before FSDP wrapped the model."""
    return private.FSDP_WRAPPERS.sub("", name).removeprefix(".")


def wrapped_names(model: nn.Module, names: tuple[str, ...]) -> list[str]:
    """Returns these modules' names in the wrapped model. Patterns are returned unchanged."""
    known = {plain_name(name): name for name, _ in model.named_modules()}
    return [known.get(name, name) for name in names]


def link_gathered_weights(patches: Patches) -> None:
    """Links each weight that FSDP2 gathers to its shard, so that `parameters_of` can find it."""

    def gather(original: Any, weight: Any) -> None:
        original(weight)
        TRAINED_AS.set(weight.unsharded_param, weight.sharded_param)

    patches.wrap(*private.fsdp_gathering(), gather)


def pieces_of(parameter: Tensor) -> dict[str, Tensor]:
    """Returns the weights inside an FSDP1 flat parameter by name, or {} for any other parameter.

    They are views of this rank's shard, and their gradients are views of its current gradient.
    """
    pieces = _PIECES.get(parameter) or {}
    if not pieces:
        return pieces
    with unobserved():
        values, gradient = private.flat_shard(parameter).detach(), parameter.grad
        # Inside no_sync(), the gradient is unsharded and not yet reduced.
        is_reduced = gradient is not None and gradient.shape == values.shape
        for piece, (_, place, _) in zip(
            pieces.values(), private.flat_layout(parameter), strict=True
        ):
            start = place.offset_in_shard or 0
            span = slice(start, start + (place.numel_in_shard or 0))
            piece.grad, piece.data = None, values[span]
            if gradient is not None and is_reduced:
                piece.grad = torch.empty_like(piece)
                piece.grad.data = gradient[span]  # Setting `.data` allows another dtype.
    return pieces


def find_shards(model: nn.Module) -> dict[str, Shard]:
    """Returns this rank's shard of each weight, by the weight's name.

    It also tags each flat parameter with the weights inside it, for `pieces_of`.
    """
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
    """Yields the name and module of each FSDP1 wrapper in the model."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for name, module in model.named_modules():
            if isinstance(module, fsdp.FullyShardedDataParallel):
                yield name, module


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 manages any part of the model."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return any(isinstance(module, kinds) for module in model.modules())


@dataclass
class Policies:
    """Rewrites each mixed-precision policy as FSDP receives it, and records what it rounds.

    The user's policy objects are copied, not modified. A policy that is never applied is not seen.
    """

    dtype: torch.dtype | None
    """The dtype that replaces every 16-bit dtype in a policy, or None to keep them."""
    on_compute: Callable[[torch.dtype], None]
    """Called with each 16-bit `param_dtype`, as the user wrote it."""
    without_casts: tuple[str, ...] = ()
    seen: Sharding = field(default_factory=Sharding)

    def install(self, patches: Patches) -> None:
        if not torch.distributed.is_available():
            return
        # This import takes a second, but a run has already triggered it by patching torch.compile.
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
        """Records or disables FSDP1's `no_sync`.

        Inside it, FSDP1 accumulates gradients in `param_dtype`, regardless of `reduce_dtype`.
        """
        if ACCUMULATION in self.without_casts:
            return nullcontext()
        if self.seen.policy:
            self.seen.casts.setdefault(ACCUMULATION, user_site())
        return original(model)


def _reduce_dtype(policy: Any) -> torch.dtype | None:
    """Returns the dtype in which the policy reduces gradients.

    It defaults to `param_dtype`, except that from torch 2.15 FSDP2 defaults to the weights' own
    dtype, for which this returns None.
    """
    is_fsdp2 = not hasattr(policy, "buffer_dtype")
    if is_fsdp2 and private.torch_release() >= (2, 15):
        return policy.reduce_dtype
    return policy.reduce_dtype or policy.param_dtype
