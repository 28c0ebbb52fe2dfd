"""Makes the code that runs follow a plan's mode, whether or not anything watches it."""

import torch

from ampcheck.hooks.patching import Patches
from ampcheck.run.plan import Plan
from ampcheck.run.precision import Regions, precision
from ampcheck.virtual import compiled
from ampcheck.virtual.arithmetic import replace_emulated_products, replace_products
from ampcheck.virtual.gpu import active_gpu


def impose_mode(plan: Plan, device: torch.device, patches: Patches) -> Regions:
    """Returns the record of the autocast regions. Call it before installing any dispatch mode."""
    if not plan.really_compiles:
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        if plan.mode.is_16_bit:
            _replace_kernels(device, patches)
    return patches.enter_context(
        precision(
            plan.mode,
            device.type,
            plan.imposes_dtype,
            plan.casts_in_fp32,
            shows_dtypes=plan.shows_dtypes,
        )
    )


def _replace_kernels(device: torch.device, patches: Patches) -> None:
    if active_gpu():
        replace_products(patches)
    else:
        if device.type == "cpu":
            replace_emulated_products(patches)
        compiled.simulate_on_real_device(patches)
