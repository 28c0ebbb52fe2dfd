"""What a run saw of FSDP."""

from dataclasses import dataclass, field

from ampcheck.instrument.sites import Site

INPUTS, BUFFERS, REDUCTION, ACCUMULATION = "inputs", "buffers", "reduction", "accumulation"
"""What a mixed-precision policy may round beside the weights. A plan can leave each in FP32."""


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
