"""Where CUDA's kernels compute differently from the CPU's: one small rule for each such op.

Each module fills the table in `table.py` with the ops that share one cause. An op without a rule
runs the CPU's own kernel, which for most ops rounds just as CUDA's does.
"""

from ampcheck.virtual.rules import (  # noqa: F401
    atomics,
    collectives,
    float8,
    products,
    refusals,
    resampling,
    scalars,
    scans,
    wide,
)
from ampcheck.virtual.rules.table import run_as_cuda

__all__ = ["run_as_cuda"]
