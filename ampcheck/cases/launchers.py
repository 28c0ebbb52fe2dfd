"""Reads the commands of `torchrun` and `accelerate launch`, with those launchers' own parsers.

ampcheck never runs a launcher. It starts the ranks itself, with the variables that the launcher
would have set.
"""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ampcheck.errors import InputError

_TORCHRUN = (["torchrun"], ["-m", "torch.distributed.run"])
_ACCELERATE = (
    ["accelerate", "launch"],
    ["accelerate-launch"],
    ["-m", "accelerate.commands.launch"],
)
_NO_DEEPSPEED = (
    "ampcheck cannot check DeepSpeed, which scales the loss and keeps master weights in its own "
    "way. Check the same script without it."
)


class Launch(NamedTuple):
    """What a launcher's command asks for."""

    script: list[str]
    """The words that would follow `python`."""
    variables: dict[str, str]
    ranks: int | None = None
    """None where the command does not give a number."""


def read_launch(words: list[str]) -> Launch | None:
    """Returns None if the command starts with no launcher."""
    named = [Path(word).name for word in words[:1]] + words[1:]
    if named[:1] == ["deepspeed"]:
        raise InputError(_NO_DEEPSPEED)
    for spellings, read in (_TORCHRUN, _read_torchrun), (_ACCELERATE, _read_accelerate):
        for spelling in spellings:
            if named[: len(spelling)] == spelling:
                return read(words[len(spelling) :])
    return None


def _read_torchrun(words: list[str]) -> Launch:
    from torch.distributed.run import get_args_parser

    options = _parse("torchrun", get_args_parser(), words)
    # "gpu" and "auto" mean all the GPUs of the training machine, which the setting has to tell.
    ranks = int(options.nproc_per_node) if options.nproc_per_node.isdigit() else None
    return Launch(_script_of(options), {"TORCHELASTIC_RUN_ID": "ampcheck"}, ranks)


def _read_accelerate(words: list[str]) -> Launch:
    try:
        from accelerate.commands.launch import _validate_launch_command, launch_command_parser
        from accelerate.utils.launch import prepare_multi_gpu_env
    except ImportError:
        raise InputError("The command needs accelerate, which is not installed.") from None

    options = _parse("accelerate launch", launch_command_parser(), words)
    try:
        _validate_launch_command(options)  # It also fills in the configuration file's values.
        ranks = max(1, int(options.num_processes) // int(options.num_machines or 1))
        # On any machine but the first, accelerate does not test whether its port is free.
        options.num_machines, options.machine_rank, options.gpu_ids = 2, 1, "all"
        wanted = prepare_multi_gpu_env(options)
    except (ValueError, OSError, RuntimeError) as error:
        raise InputError(f"accelerate launch refuses this command: {error}") from None
    if options.use_deepspeed:
        raise InputError(_NO_DEEPSPEED)
    variables = {name: value for name, value in wanted.items() if os.environ.get(name) != value}
    variables.pop("OMP_NUM_THREADS", None)  # The ranks share the threads that ampcheck has.
    if options.gradient_accumulation_steps:
        steps = str(options.gradient_accumulation_steps)
        variables["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = steps
    return Launch(_script_of(options), variables, ranks)


def _parse(launcher: str, parser: argparse.ArgumentParser, words: list[str]) -> Any:
    def refuse(message: str) -> NoReturn:
        raise InputError(f"{launcher} refuses this command: {message}.")

    parser.error = refuse  # type: ignore[method-assign]
    options = parser.parse_args(words)
    if options.no_python:
        raise InputError(f"ampcheck checks Python scripts only. Name the one that {launcher} runs.")
    return options


def _script_of(options: Any) -> list[str]:
    start = ["-m"] if options.module else []
    return [*start, options.training_script, *options.training_script_args]
