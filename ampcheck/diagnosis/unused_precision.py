"""Explains why a model did not run in the mode's precision."""

import re

from ampcheck.diagnosis.locate import finding
from ampcheck.hardware.profile import Profile
from ampcheck.run.record import Run, SiteKind
from ampcheck.verdict import Finding, Severity


def explain_threads(run: Run, severity: Severity = "error") -> Finding | None:
    """Returns a finding if another thread ran without autocast, or in the wrong autocast dtype."""
    dtype = run.plan.mode.dtype
    if site := run.sites.get(SiteKind.THREAD_IN_ANOTHER_DTYPE):
        return finding(
            run,
            "autocast-lost-in-thread",
            site,
            f"The threads started here run in autocast's default dtype, not in {dtype}. "
            "DataParallel passes on whether autocast is on, but not its dtype.",
            f'Open torch.autocast("cuda", dtype=torch.{dtype}) inside the model\'s forward, or use '
            "DistributedDataParallel.",
        )
    if site := run.sites.get(SiteKind.THREAD_WITHOUT_AUTOCAST):
        return finding(
            run,
            "autocast-lost-in-thread",
            site,
            "The thread started here runs a module outside autocast, because autocast's state is "
            "thread-local.",
            "Open torch.autocast again inside the function that the thread runs.",
            severity=severity,
        )
    return None


def explain_unused_precision(run: Run, device_type: str) -> Finding:
    """Returns the most specific reason why no op ran in the mode's dtype."""
    if threads := explain_threads(run):
        return threads
    stored = {run.state[name].dtype for name in run.weights}
    if stored and all(re.match("float64|complex", dtype) for dtype in stored):
        dtypes = " and ".join(sorted(stored))
        message = f"The model's weights are {dtypes}, which autocast does not cast."
        fix = (
            f"Use float32 for the layers that do not need {dtypes}. If there are none, AMP cannot "
            "help this model."
        )
        return finding(run, "autocast-unused", run.sites.get(SiteKind.MODEL_MADE), message, fix)
    wrap = f'Run the forward pass and the loss inside torch.autocast("{device_type}").'
    regions = run.regions.items()
    if not any(region.enabled and region.device_type == device_type for region, _ in regions):
        for region, site in regions:
            if region.enabled:
                message = (
                    f"Autocast is enabled for {region.device_type!r}, but the model is on "
                    f"{device_type!r}, so it casts nothing."
                )
                return finding(run, "wrong-device-type", site, message, wrap)
        for _, site in regions:
            fix = "Enable autocast in this mode, whether or not the scaler is enabled."
            return finding(run, "autocast-unused", site, "This autocast region is disabled.", fix)
    message = "Autocast had no effect: no matmul or convolution ran inside an enabled region."
    return finding(run, "autocast-unused", run.sites.get(SiteKind.FORWARD), message, wrap)


def explain_unused_gpu(run: Run) -> Finding:
    """Returns the finding for code that trains or serves its model on the CPU."""
    message = (
        "The model's weights and matmuls stay on the CPU, so this run shows nothing about the GPU."
    )
    fix = (
        'Move the model and its batches to "cuda" when torch.cuda.is_available(). To check the '
        "code as it is, use the profile cpu."
    )
    return finding(run, "gpu-unused", run.sites.get(SiteKind.MODEL_MADE), message, fix)


def explain_unused_float8(run: Run) -> Finding:
    """Returns the finding for a model that has no layer which the mode can convert."""
    name, multiple = run.plan.mode.name, run.plan.mode.layer_multiple
    message = (
        f"The mode {name} converts only nn.Linear layers that run under autocast and whose "
        f"in_features and out_features are multiples of {multiple}. This model has no such layer."
    )
    fix = f"Pad the sizes of its large Linear layers to multiples of {multiple}, or stay in bf16."
    return finding(run, "autocast-unused", run.sites.get(SiteKind.MODEL_MADE), message, fix)


def explain_emulation(run: Run, profile: Profile) -> Finding:
    """Returns the warning for code that chooses bfloat16 on a GPU without bfloat16 hardware."""
    sites = (site for region, site in run.regions.items() if region.dtype == "bfloat16")
    message = (
        f"The code chooses bfloat16, which {profile.name} only emulates: it runs without Tensor "
        "Cores, and more slowly than FP32. torch.cuda.is_bf16_supported() counts emulation too."
    )
    fix = (
        "Call torch.cuda.is_bf16_supported(including_emulation=False), and use float16 with a "
        "GradScaler if it returns False."
    )
    site = next(sites, run.sites.get(SiteKind.CAST_TO_16_BITS))
    return finding(run, "emulated-bf16", site, message, fix)
