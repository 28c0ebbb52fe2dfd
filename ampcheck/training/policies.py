"""Makes FSDP's mixed-precision policies follow a mode, as autocast's regions do."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ampcheck.instrument import private, shards
from ampcheck.instrument.ops import HALF
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.sites import user_site
from ampcheck.records.sharding import ACCUMULATION, BUFFERS, INPUTS, REDUCTION, Sharding

_DTYPES = ("param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype")
_INPUT_SWITCHES = ("cast_forward_inputs", "cast_root_forward_inputs")

_ALIGNMENT = 8
"""FSDP1 pads each weight to 16 bytes, which is this many 16-bit elements. FP32 gets the same
padding here, or the ranks' shares would end at other elements and could not be compared."""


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
        shards.link_gathered_weights(patches)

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
