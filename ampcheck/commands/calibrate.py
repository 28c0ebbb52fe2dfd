"""`ampcheck calibrate`: measures this machine's device and writes its profile."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ampcheck.errors import InputError
from ampcheck.hardware.fields import FIELDS, GIB
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.selection import select_profiles
from ampcheck.hardware.support import why_no_estimates

_MEANINGLESS_ON_A_CPU = ("capability", "multiprocessors", "cudnn", "cublas", "memory_gib")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("calibrate", help="measure this device and write its profile")
    parser.add_argument("-o", "--output", type=Path, help="default: NAME_calibrated.toml")
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ampcheck.performance.cost.calibration import calibrated

    [(detected, _)] = select_profiles(["detected"])
    if reason := why_no_estimates(detected):
        raise InputError(f"{reason} So there is nothing to calibrate.")
    path: Path = options.output or Path(f"{detected.name}_calibrated.toml")
    if path.suffix.lower() != ".toml":
        raise InputError(f"A profile's file name must end in .toml, and {path} does not.")
    if path.exists() and not options.force:
        raise InputError(f"{path} exists. Choose another --output, or replace it with --force.")
    print(f"Measuring {detected.device_name} ...", flush=True)
    text = _as_toml(calibrated(detected))
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"\n{text}\nWrote {path}. Use it with --ampcheck-profile {path}")
    if detected.is_cpu:
        print(
            "No usable GPU was found, so this is the CPU's profile. It is for reference only, "
            "because ampcheck always measures a CPU and never estimates it."
        )
    return 0


def _as_toml(profile: Profile) -> str:
    values = asdict(profile) | {
        "memory_gib": profile.memory_bytes / GIB,
        "capability": profile.capability_text,
        "cudnn": profile.cudnn_text if profile.cudnn[0] else None,
    }
    left_out = _MEANINGLESS_ON_A_CPU if profile.is_cpu else ()
    names = [name for name in FIELDS if values.get(name) and name not in left_out]
    # JSON strings, numbers and lists are valid TOML too.
    return "".join(f"{name} = {json.dumps(_rounded(values[name]))}\n" for name in names)


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value
