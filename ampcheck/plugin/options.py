"""Declares and reads the plugin's command-line options and ini settings."""

import re
from pathlib import Path

import pytest

_OPTIONS = (
    ("--ampcheck", "MODULE", "Check a dotted name, file, folder or printed test id. Repeatable."),
    ("--ampcheck-script", "COMMAND", 'Check a script, such as "train.py --lr 3e-4". Repeatable.'),
    (
        "--ampcheck-profile",
        "NAMES",
        "Profiles, comma-separated or repeated: names, detected, all, or a TOML file. "
        "Default: the detected GPU; with none, cpu plus gtx1080ti, t4 and a100, simulated.",
    ),
    (
        "--ampcheck-mode",
        "NAMES",
        "Precision modes, comma-separated or repeated: fp32, tf32, fp16, bf16, fp16_master, "
        "fp16_true, bf16_true, fp8, mxfp8 or nvfp4. Default: fp16,bf16.",
    ),
    ("--ampcheck-steps", "N", "How many steps to compare with FP32. Default: 30."),
    (
        "--ampcheck-full-size-args",
        "ARGS",
        'Arguments that give a script its production size, as in ="--batch 64".',
    ),
    ("--ampcheck-against", "REVISION", "Also compare with the code at this git revision."),
    ("--ampcheck-seed", "N", "The seed. Default: 0."),
    ("--ampcheck-json", "PATH", "Write a JSON report."),
    ("--ampcheck-html", "PATH", "Write a self-contained HTML report."),
    ("--ampcheck-baseline", "PATH", "An earlier JSON report. A regression against it fails."),
)

INI_PREFIX = "ampcheck_"
VIRTUAL_GPU = f"{INI_PREFIX}virtual_gpu"
INI_HELP = {
    "steps": "How many steps to compare with FP32",
    "seed": "The seed",
    "profiles": "The GPU profiles",
    "modes": "The precision modes",
    "checks": "The checks to run",
    "batch_size": "The production batch size, for full_size, memory and speed",
    "batch_shape": "The production shape of the batch's first tensor, such as (16, 4096)",
    "full_size_args": "Arguments that give a script its production size",
    "total_steps": "The length of a model module's real run, for long_run",
    "budget": "Processor seconds after which one run of full_size or long_run is cut off",
    "min_speedup": "The minimum speed-up over FP32",
    "max_memory_mib": "The maximum peak memory, in MiB",
    "max_memory_ratio": "The maximum peak memory, as a share of FP32's",
    "min_tensor_core_share": "The minimum share of matmul and convolution work on Tensor Cores",
    "loss_tolerance": "Replaces the calibrated limit on the loss",
    "gradient_tolerance": "Replaces the calibrated limit on gradients",
    "ignore": "Accepted findings, one a line, as 'code: reason'",
    "world_size": "The number of ranks of a distributed run",
    "sharding": "How a module's ranks share the model: ddp or fsdp",
    "gpus": "The number of virtual GPUs",
    "loss_scale": "fp16_master's loss scale: dynamic or a number",
    "input_range": "'low, high': search these inputs for one that breaks mixed precision",
    "timeout": "Seconds that a script or a rank may go without progress",
    "writable": "Folders in which a script may really write",
    "network": "Let a script send to the network until its compared steps end, and stop it there",
    "whole_script": "Let a script go on to its validation and checkpoint, and resume it",
    "require_coverage": "Fail if no compared run reached some of the tensor code",
    "against": "A git revision whose code must compute the same",
}

# Without a module to check these would do nothing, and a gate would pass having checked nothing.
_NEED_A_CASE = ("--ampcheck-json", "--ampcheck-html", "--ampcheck-baseline", "--ampcheck-against")


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("ampcheck", "mixed-precision checks for PyTorch")
    for flag, metavar, text in _OPTIONS:
        group.addoption(flag, action="append", metavar=metavar, help=text)
    group.addoption(
        "--ampcheck-require-gpu",
        action="store_true",
        help="With no usable GPU, fail instead of falling back to the CPU and simulated GPUs.",
    )
    group.addoption(
        "--ampcheck-virtual-gpu",
        metavar="PROFILE",
        help="Run the whole session on a virtual GPU, such as t4, so that CUDA tests need no GPU.",
    )
    parser.addini(VIRTUAL_GPU, "ampcheck: The virtual GPU on which the whole session runs.")
    for name, text in INI_HELP.items():
        parser.addini(INI_PREFIX + name, f"ampcheck: {text}.")


def asks_for_checks(config: pytest.Config) -> bool:
    if config.getoption("--ampcheck") or config.getoption("--ampcheck-script"):
        return True
    for flag in _NEED_A_CASE:
        if typed(config, flag):
            raise pytest.UsageError(f"{flag} needs --ampcheck or --ampcheck-script beside it.")
    return False


def session_profile(config: pytest.Config) -> str | None:
    """The profile of the session's virtual GPU. It can be read before conftest.py is imported."""
    early = config.known_args_namespace
    if early.help or early.version:
        return None
    name, folder = early.ampcheck_virtual_gpu, config.invocation_params.dir
    if name is None:
        name = re.sub(r"(^|\s)[#;].*", "", config.getini(VIRTUAL_GPU))
        folder = config.inipath.parent if config.inipath else folder
    name = name.strip().strip("\"'")
    if name.lower().endswith(".toml"):  # Child processes may have another working folder.
        return str(folder / Path(name).expanduser())
    return name or None


def given(config: pytest.Config, flag: str) -> list[str]:
    """Returns an option's values. Those on the command line replace those from addopts."""
    return typed(config, flag) or config.getoption(flag) or []


def typed(config: pytest.Config, flag: str) -> list[str]:
    """Returns the values that were typed on the command line. pytest puts them after addopts."""
    count = sum(str(word).partition("=")[0] == flag for word in config.invocation_params.args)
    return (config.getoption(flag) or [])[-count:] if count else []
