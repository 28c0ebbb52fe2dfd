"""`ampcheck compare`: estimates a model's or a script's time and memory on every GPU."""

import argparse
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ampcheck.cases.source import ScriptSource, Source
from ampcheck.commands.arguments import CASE_HELP, add_network_option, cases_of, not_checked
from ampcheck.commands.table import table
from ampcheck.errors import InputError
from ampcheck.hardware.modes import BASELINE, find_mode
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.selection import select_profiles
from ampcheck.hardware.support import unsupported, why_no_estimates, why_no_estimates_in
from ampcheck.text import listed, significant

if TYPE_CHECKING:
    from ampcheck.drivers.base import Executor
    from ampcheck.performance.estimates import Estimate

_SPEED = ("profile", "mode", "step ms", "speed-up", "peak MiB", "largest batch", "examples/s")
_SPLIT = ("weights", "gradients", "optimizer", "activations")
_LEGEND = (
    "speed-up compares each mode with the baseline on the same GPU. "
    "examples/s is the throughput at the largest batch. ± gives the errors of the step time and "
    "of the peak memory. The four parts of the memory are in MiB. Each is shown at its own "
    "maximum, so they do not add up to the peak."
)
_MIB = 2**20


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("compare", help="estimate a model's time and memory on each GPU")
    parser.add_argument("model_module", help=CASE_HELP)
    parser.add_argument("--profile", action="append", help="names or TOML files (default: all)")
    parser.add_argument("--mode", action="append", help="default: the module's, or fp16,bf16")
    parser.add_argument("--batch-size", help="default: the module's batch_size, or its data's")
    add_network_option(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    chosen = [profile for profile, _ in select_profiles(options.profile or ["all"])]
    skipped = list(filter(None, map(why_no_estimates, chosen)))
    gpus = [profile for profile in chosen if not profile.is_cpu and not why_no_estimates(profile)]
    if not gpus:
        reason = skipped[0] if skipped else "compare estimates GPUs only, and `cpu` is not a GPU."
        raise InputError(f"{reason} See `ampcheck profiles`.")
    from ampcheck.drivers.runner import Runner

    modes = options.mode and ",".join(options.mode)
    typed = {"modes": modes, "batch_size": options.batch_size, "network": options.network}
    for case in cases_of(options.model_module, **typed):
        with closing(Runner(case.source, case.settings, progress=lambda text: None)) as runner:
            if case.settings.full_size_args:
                runner = runner.at_full_size(case.settings.production_shape)
            comparison = _comparison(case.source, runner.executor, gpus)
            print(comparison, *skipped, *not_checked(runner.executor.refusals), "", sep="\n")
    return 0


def _comparison(source: Source, executor: "Executor", gpus: list[Profile]) -> str:
    from ampcheck.numerics.measurements import Measurements
    from ampcheck.performance.tracing import StepFailed

    estimate = Measurements(executor).estimator.estimate
    modes = [BASELINE, *map(find_mode, executor.settings.modes)]
    modes = [mode for mode in modes if executor.can_cast_model or not mode.casts_model]
    left_out = list(filter(None, map(why_no_estimates_in, modes)))
    modes = [mode for mode in modes if not why_no_estimates_in(mode)]
    pairs = [(gpu, mode) for gpu in gpus for mode in modes if not unsupported(gpu, mode)]
    try:
        rows = [_row(estimate(gpu, mode), estimate(gpu, BASELINE)) for gpu, mode in pairs]
    except StepFailed as failure:
        option = "--ampcheck-script" if isinstance(source, ScriptSource) else "--ampcheck"
        raise InputError(
            f"The step of {source.name} raises {failure}\nRun `pytest {option} {source.path.name}` "
            "to find the cause."
        ) from None
    title = _title(source, executor, estimate(gpus[0], BASELINE))
    header = (*_SPEED, *_SPLIT, "±", "")
    caveats = (finding.message for pair in pairs for finding in estimate(*pair).caveats())
    body = table(header, rows, left=(0, 1, len(header) - 1))
    fastest = _fastest([estimate(*pair) for pair in pairs])
    return "\n\n".join([title, body, *fastest, _LEGEND, *dict.fromkeys(caveats), *left_out])


def _fastest(estimates: list["Estimate"]) -> list[str]:
    """Returns a sentence on the quickest row that fits, if several GPUs are compared."""
    fitting = sorted((each for each in estimates if each.fits), key=lambda each: each.time.step_ms)
    if len({each.profile.name for each in fitting}) < 2:
        return []
    best = fitting[0]
    limit = best.time.step_ms * (1 + best.time_error)
    close = {each.profile.name: None for each in fitting if each.time.step_ms <= limit}
    others = [name for name in close if name != best.profile.name]
    doubt = f" Within the error of that: {listed(others, 6)}." if others else ""
    row = f"{best.profile.name} in {best.mode.name}"
    return [f"Fastest at this batch size: {row}, with {best.time.step_ms:,.1f} ms a step.{doubt}"]


def _title(source: Source, executor: "Executor", baseline: "Estimate") -> str:
    batch = f" at batch {executor.size:,}" if executor.size else ""
    settings = executor.settings
    ranks = settings.ranks if executor.measures_on_real_ranks else settings.world_size
    which = f"one of {ranks} ranks" if ranks > 1 else "one GPU"
    title = f"{source.name}{batch}: estimated, for {which}. The baseline has no AMP"
    if baseline.half_dtype:
        return f"{title}, but the model's own weights make it compute in {baseline.half_dtype}."
    return f"{title}."


def _row(estimate: "Estimate", baseline: "Estimate") -> list[str]:
    from ampcheck.performance.cost.memory import memory_split

    gpu, mode, step_ms = estimate.profile, estimate.mode, estimate.time.step_ms
    notes = {
        _lack_of_memory(estimate): not estimate.fits,
        "no Tensor Cores": mode.is_16_bit and not gpu.has_tensor_cores,
        "too small to keep it busy": estimate.time.too_small,
    }
    split = memory_split(estimate.trace, mode, estimate.ranks)
    return [
        gpu.name,
        mode.name,
        f"{step_ms:,.1f}",
        ""
        if estimate is baseline or not baseline.fits
        else f"{baseline.time.step_ms / step_ms:.2f}",
        f"{estimate.memory.peak_mib:,.0f}",
        *_at_the_largest_batch(estimate),
        *(f"{size / _MIB:,.0f}" for size in split),
        f"{estimate.time_error:.0%}, {estimate.memory.error:.0%}",
        ", ".join(note for note, applies in notes.items() if applies),
    ]


def _lack_of_memory(estimate: "Estimate") -> str:
    from ampcheck.performance.savings import fewest_ranks

    count = None if estimate.fits else fewest_ranks(estimate, estimate.ranks.count)
    return f"does not fit; would fit sharded over {count} GPUs" if count else "does not fit"


def _at_the_largest_batch(estimate: "Estimate") -> tuple[str, str]:
    """Returns the largest batch that fits, and the examples per second at that batch."""
    batch = estimate.max_batch
    if not batch:
        return "unknown" if batch is None else "none fits", "-"
    return f"{batch:,}", significant(batch / estimate.time_at(batch).step_ms * 1e3)
