"""`ampcheck compare`: a model's estimated time and memory on every GPU."""

import argparse
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ampcheck.api.agenda import BrokenCase, RequestedCase, agenda
from ampcheck.cases.layers import Layers
from ampcheck.cases.requests import module_requests
from ampcheck.cases.settings import read_layer
from ampcheck.cases.source import Source
from ampcheck.commands.table import table
from ampcheck.errors import InputError
from ampcheck.hardware.modes import BASELINE, Mode, find_mode
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.selection import select_profiles
from ampcheck.hardware.support import unsupported

if TYPE_CHECKING:
    from ampcheck.executors.base import Executor
    from ampcheck.measure.estimates import Estimator

_HEADER = ("profile", "mode", "step ms", "speed-up", "peak MiB", "largest batch", "")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("compare", help="estimate a model's time and memory on each GPU")
    parser.add_argument("model_module", help="a dotted name, a file or a folder")
    parser.add_argument("--profile", action="append", help="names or TOML files (default: all)")
    parser.add_argument("--mode", action="append", help="default: the module's, or fp16,bf16")
    parser.add_argument("--batch-size", help="default: the module's batch_size, or its data's")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    chosen = select_profiles(options.profile or ["all"])
    gpus = [profile for profile, _ in chosen if not profile.is_cpu]
    if not gpus:
        raise InputError("compare estimates GPUs, and `cpu` is none. See `ampcheck profiles`.")
    from ampcheck.executors.runner import Runner

    for case in _cases(options):
        with closing(Runner(case.source, case.settings, progress=lambda text: None)) as runner:
            print(_comparison(case.source, runner.executor, gpus), end="\n\n")
    return 0


def _cases(options: argparse.Namespace) -> Iterator[RequestedCase]:
    typed = {"modes": options.mode and ",".join(options.mode), "batch_size": options.batch_size}
    layers, root = Layers(command_line=read_layer(typed, "the command line")), Path.cwd()
    requests = list(module_requests(options.model_module, [root]))
    for entries in agenda(requests, layers, root).values():
        for entry in entries:
            if isinstance(entry, BrokenCase):
                raise InputError(entry.message)
            yield entry


def _comparison(source: Source, executor: "Executor", gpus: list[Profile]) -> str:
    from ampcheck.measure.estimates import MEMORY_ERROR, TIME_ERROR, Estimator
    from ampcheck.measure.tracing import StepFailed

    estimator = Estimator(executor.trace)
    modes = [BASELINE, *map(find_mode, executor.settings.modes)]
    pairs = [(gpu, mode) for gpu in gpus for mode in modes if not unsupported(gpu, mode)]
    try:
        rows = [_row(estimator, gpu, mode) for gpu, mode in pairs]
    except StepFailed as failure:
        raise InputError(
            f"The step of {source.name} raises {failure}\n"
            f"`pytest --ampcheck {source.path.name}` finds the cause."
        ) from None
    size = executor.size
    title = (
        f"{source.name}{f' at batch {size:,}' if size else ''}: estimated, with a mean error of "
        f"{TIME_ERROR:.0%} for time and {MEMORY_ERROR:.0%} for memory. The baseline has no AMP."
    )
    caveats = (finding.message for pair in pairs for finding in estimator.estimate(*pair).caveats())
    return "\n\n".join([title, table(_HEADER, rows, left=(0, 1, 6)), *dict.fromkeys(caveats)])


def _row(estimator: "Estimator", gpu: Profile, mode: Mode) -> list[str]:
    estimate, baseline = estimator.estimate(gpu, mode), estimator.estimate(gpu, BASELINE)
    notes = {
        "does not fit": not estimate.fits,
        "no Tensor Cores": mode.is_16_bit and not gpu.has_tensor_cores,
        "too small to keep it busy": estimate.time.too_small,
    }
    return [
        gpu.name,
        mode.name,
        f"{estimate.time.step_ms:,.1f}",
        "" if mode == BASELINE else f"{baseline.time.step_ms / estimate.time.step_ms:.2f}",
        f"{estimate.memory.peak_mib:,.0f}",
        "unknown" if estimate.max_batch is None else f"{estimate.max_batch:,}",
        ", ".join(note for note, applies in notes.items() if applies),
    ]
