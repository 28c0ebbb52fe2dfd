"""`ampcheck profiles`: lists the GPUs and what each supports."""

import argparse
from typing import Any

from ampcheck.commands.table import table
from ampcheck.hardware.attention import Attention
from ampcheck.hardware.catalog import all_profiles, find_profile
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.support import unsupported

_HEADER = "profile|device|cc|GiB|GB/s|FP32|Tensor|FP8|cuDNN|modes|fp16 attention"
_LEGEND = "FP32, Tensor and FP8 are peak TFLOPS. Without Tensor Cores, fp16 saves only memory."


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("profiles", help="list the GPUs and what each supports")
    parser.add_argument("names", nargs="*", help="profiles or TOML files, shown with their sources")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    named = [find_profile(name) for name in options.names]
    rows = [_row(profile) for profile in named or all_profiles()]
    print(table(_HEADER.split("|"), rows, left=(0, 1, 8, 9, 10)), _LEGEND, sep="\n\n")
    for profile in named:
        print(f"\nSources of {profile.name}:", *profile.sources or ["none given"], sep="\n  ")
    return 0


def _row(profile: Profile) -> list[str]:
    main_modes = ("fp32", "tf32", "fp16", "bf16", "fp8", "mxfp8", "nvfp4")
    modes = " ".join(name for name in main_modes if not unsupported(profile, MODES[name]))
    if profile.is_cpu:
        return [profile.name, profile.device_name, *["-"] * 7, modes, "-"]
    return [
        profile.name,
        profile.device_name,
        profile.capability_text,
        f"{profile.memory_bytes / 2**30:.3g}",
        f"{profile.bandwidth_gb_s:.0f}",
        f"{profile.fp32_tflops:.1f}",
        f"{profile.tensor_tflops:.0f}" if profile.has_tensor_cores else "none",
        f"{profile.fp8_tflops:.0f}" if profile.fp8_tflops else "-",
        profile.cudnn_text,
        modes,
        Attention("float16", head_size=64).backend(profile),
    ]
