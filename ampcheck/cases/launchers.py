"""Reads the commands of torchrun, accelerate and DeepSpeed, with those launchers' own parsers.

ampcheck never runs a launcher. It starts the ranks itself, with the variables and the arguments
that the launcher would have given them.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

from ampcheck.errors import InputError

AS_A_RANK = {"TORCHELASTIC_RUN_ID": "ampcheck"}
"""The variable that marks a command whose script gets the variables of a rank."""


class Launch(NamedTuple):
    """What a launcher's command asks for."""

    script: list[str]
    """The words that would follow `python`."""
    variables: dict[str, str]
    ranks: int | None = None
    """None where the command means all the GPUs of its machine, which the setting has to tell."""
    rank_option: str | None = None
    """The option by which the launcher tells each script its local rank."""


def launcher_of(words: list[str]) -> str | None:
    """Returns the launcher with which the command starts, such as "accelerate launch"."""
    named = [Path(word).name for word in words[:1]] + words[1:]
    return next((name for name in _READERS if named[: len(name.split())] == name.split()), None)


def read_launch(words: list[str]) -> Launch:
    """Reads the words that would follow `python`, or a launcher's command."""
    if launcher := launcher_of(words):
        return _READERS[launcher](words[len(launcher.split()) :])
    return Launch(words, {})


def _read_torchrun(words: list[str]) -> Launch:
    from torch.distributed.run import get_args_parser

    options = _parse("torchrun", get_args_parser().parse_args, words)
    return Launch(_script_of(options), AS_A_RANK, _count(options.nproc_per_node))


def _read_distributed_launch(words: list[str]) -> Launch:
    from torch.distributed.launch import parse_args

    options = _parse("torch.distributed.launch", parse_args, words)
    rank_option = None if options.use_env else "--local-rank"
    return Launch(_script_of(options), AS_A_RANK, _count(options.nproc_per_node), rank_option)


def _count(processes: str) -> int | None:
    return int(processes) if processes.isdigit() else None


def _read_deepspeed(words: list[str]) -> Launch:
    try:
        from deepspeed.launcher.runner import parse_args
    except ImportError:
        raise InputError("The command needs deepspeed, which is not installed.") from None

    options = _parse("deepspeed", parse_args, words)
    # The form of --include is "host:0,1@other:0,1".
    included = options.include.partition("@")[0].partition(":")[2]
    ranks = len(included.split(",")) if included else max(options.num_gpus, 0)
    script = [*["-m"] * options.module, options.user_script, *options.user_args]
    rank_option = None if options.no_local_rank else "--local_rank"
    return Launch(script, AS_A_RANK, ranks or None, rank_option)


def _read_accelerate(words: list[str]) -> Launch:
    try:
        from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    except ImportError:
        raise InputError("The command needs accelerate, which is not installed.") from None

    options = _parse("accelerate launch", launch_command_parser().parse_args, words)
    names_a_count, asks_for_gpus = options.num_processes is not None, options.multi_gpu
    try:
        # It also fills in the configuration file's values.
        _, configured, has_configured_precision = _validate_launch_command(options)
        ranks = max(1, int(options.num_processes) // int(options.num_machines or 1))
        wanted = _accelerates_variables(options, configured, has_configured_precision)
    except (ValueError, OSError, RuntimeError) as error:
        raise InputError(f"accelerate launch refuses this command: {error}") from None
    variables = {name: value for name, value in wanted.items() if os.environ.get(name) != value}
    variables.pop("OMP_NUM_THREADS", None)  # The ranks share the threads that ampcheck has.
    if options.gradient_accumulation_steps:
        steps = str(options.gradient_accumulation_steps)
        variables["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = steps
    is_distributed = asks_for_gpus or options.use_fsdp or options.use_deepspeed
    if is_distributed or (configured and options.multi_gpu):
        variables |= AS_A_RANK
    return Launch(_script_of(options), variables, ranks if names_a_count or configured else None)


def _accelerates_variables(options: Any, configured: Any, has_precision: bool) -> dict[str, str]:
    from accelerate.utils.launch import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

    # On any machine but the first, accelerate does not test whether its port is free.
    options.num_machines, options.machine_rank, options.gpu_ids = 2, 1, "all"
    if not options.use_deepspeed:
        return dict(prepare_multi_gpu_env(options))
    fields = [*(configured.deepspeed_config if configured else ())]
    fields += ["mixed_precision"] * has_precision
    options.deepspeed_fields_from_accelerate_config = ",".join(fields)
    return dict(prepare_deepspeed_cmd_env(options)[1])


def _parse(launcher: str, parse: Callable[[list[str]], Any], words: list[str]) -> Any:
    def refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        raise InputError(f"{launcher} refuses this command: {message}.")

    with patch.object(argparse.ArgumentParser, "error", refuse):
        options = parse(words)
    if options.no_python:
        raise InputError(f"ampcheck checks Python scripts only. Name the one that {launcher} runs.")
    return options


def _script_of(options: Any) -> list[str]:
    start = ["-m"] if options.module else []
    return [*start, options.training_script, *options.training_script_args]


_READERS = {
    "torchrun": _read_torchrun,
    "-m torch.distributed.run": _read_torchrun,
    "-m torch.distributed.launch": _read_distributed_launch,
    "deepspeed": _read_deepspeed,
    "-m deepspeed.launcher.runner": _read_deepspeed,
    "accelerate launch": _read_accelerate,
    "accelerate-launch": _read_accelerate,
    "-m accelerate.commands.launch": _read_accelerate,
}
