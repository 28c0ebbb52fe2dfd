"""`ampcheck fix`: writes a file that fixes a model by keeping the fewest modules in FP32."""

import argparse
import math
import os
import sys
from contextlib import closing, redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ampcheck.api.collect import RequestedCase
from ampcheck.commands.arguments import CASE_HELP, add_network_option, cases_of, not_checked
from ampcheck.commands.fix_target import FixTarget
from ampcheck.diagnosis.fix_file import supports_fix_file
from ampcheck.errors import InputError, NotTheCasesFault
from ampcheck.hardware.support import unsupported
from ampcheck.hardware.target import Target
from ampcheck.report.progress import Progress
from ampcheck.report.text import failure_text, printable
from ampcheck.text import listed, number

if TYPE_CHECKING:
    from ampcheck.api.fixing import FixSearch, Trial

Outcome = tuple[int, list[str]]
"""The exit status, and the lines to print."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("fix", help="write a file that keeps faulty modules in FP32")
    parser.add_argument("model_module", help=f"{CASE_HELP}; or the folder of a recording")
    own = "(a recording's default is its own)"
    parser.add_argument("--profile", help=f"a GPU's name, or a TOML file {own}")
    parser.add_argument("--mode", help=f"fp16, bf16, fp16_true or bf16_true {own}")
    parser.add_argument(
        "--margin",
        type=float,
        default=4,
        help="the factor by which every 16-bit op must stay below overflow (default: 4)",
    )
    parser.add_argument("--out", type=Path, default="amp_fix.py", help="default: amp_fix.py")
    parser.add_argument(
        "--full-size-args", help='arguments for a script\'s production size, as in ="--batch 64"'
    )
    add_network_option(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    out: Path = options.out.expanduser()
    if not 1 <= options.margin < math.inf:
        raise InputError(f"--margin must be a number of at least 1, not {options.margin:g}.")
    folder = Path(options.model_module).expanduser()
    if os.path.isfile(folder / "recorder.json"):
        from ampcheck.commands.fix_recording import fix_recording  # It imports torch.

        status, lines = fix_recording(folder, out, options)
        print(printable("\n".join(lines)))
        return status
    if not (options.profile and options.mode):
        raise InputError("ampcheck fix needs --profile and --mode, unless it is given a recording.")
    # The model is built dozens of times, and what it prints each time would bury the result.
    progress = Progress(partial(print, end="", file=sys.stderr, flush=True), status=None)
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()), progress.of("fix"):
        status, lines = _search(options, out, progress)
    print(printable("\n".join(lines)))
    return status


def _search(options: argparse.Namespace, out: Path, progress: Progress) -> Outcome:
    case, target = _case_and_target(options)
    FixTarget(out, case.source).earlier_modules()  # It raises now, and not after the search.
    from ampcheck.api.examination import Examination  # These import torch.
    from ampcheck.api.fixing import FixSearch
    from ampcheck.hooks.sites import call_user

    with closing(Examination(case.source, case.settings, progress.show)) as examination:
        experiment = examination.experiment(target)
        if target.mode.casts_model and not experiment.executor.can_cast_model:
            raise InputError(
                f"The mode {target.mode.name} needs to cast the model, but a script builds its own."
            )
        search = FixSearch(experiment, options.margin)
        try:
            status, lines = call_user(_fix, search, case, options, out)
        except NotTheCasesFault as error:
            raise InputError(str(error)) from None
    return status, [*lines, *not_checked(experiment.executor.refusals)]


def _case_and_target(options: argparse.Namespace) -> tuple[RequestedCase, Target]:
    typed = {"profiles": options.profile, "modes": options.mode, "network": options.network}
    typed["full_size_args"] = options.full_size_args
    cases = list(cases_of(options.model_module, **typed))
    if len(cases) != 1:
        names = listed([case.id for case in cases])
        raise InputError(f"ampcheck fix takes one case. Name one of these: {names}.")
    target, *others = dict.fromkeys(target for _, target in cases[0].tests)
    if others:
        raise InputError("ampcheck fix takes one profile and one mode.")
    mode = target.mode
    if not supports_fix_file(mode):
        raise InputError(f"--mode must be fp16, bf16, fp16_true or bf16_true, not {mode.name}.")
    if reason := unsupported(target.profile, mode):
        raise InputError(reason)
    return cases[0], target


def _fix(
    search: "FixSearch", case: RequestedCase, options: argparse.Namespace, out: Path
) -> Outcome:
    from ampcheck.diagnosis.repair import cost_of

    trial, file = search.best(), FixTarget(out, case.source)
    # If the case applies an earlier fix, the new file must keep that one's modules.
    is_in_use = file.is_named_by_the_source or out.stem in sys.modules
    if trial.passes and trial.modules and is_in_use and (earlier := file.earlier_modules()):
        trial = search.with_modules([*earlier, *trial.modules])
    target = trial.experiment.target
    where = f"{case.source.name} on {target.profile.name} in {target.mode.name}"
    margin = f"every 16-bit op stays {options.margin:g} times below overflow"
    if not trial.passes:
        return _without_a_cure(search.trial(()), trial, case, where)
    if not trial.modules:
        return 0, [f"Nothing to fix: {where} passes its numeric checks, and {margin}."]
    cost = cost_of(search.trial(()).experiment, trial.experiment.in_fp32)
    file.write(trial.text, trial.modules)
    lines = [
        f"Wrote {out}. It keeps these modules in float32:",
        *(f"    {name}" for name in trial.modules),
        f"With this file, {where} passes its numeric checks, and {margin} "
        f"({trial.experiment.evidence}).",
        f"Cost: {cost or 'ampcheck has no estimate for this case'}.",
        f"To use it: import {out.stem}, and call {out.stem}.apply(model).",
    ]
    return 0, lines


def _without_a_cure(first: "Trial", last: "Trial", case: RequestedCase, where: str) -> Outcome:
    """Describes the fault that is left."""
    from ampcheck.api.fixing import first_failure
    from ampcheck.hooks.op_names import usual_name

    lines = [f"No set of modules kept in float32 fixes {where}, so nothing was written."]
    if last.modules:
        lines.append(f"The last attempt kept {listed(last.modules)} in float32.")
    failure = first.failure or first_failure(first.experiment)
    # The modules fixed one fault, and uncovered a second.
    if last.failure and last.failure[0] != "runs":
        failure = last.failure
    if failure:
        check, verdict = failure
        text = failure_text(case.result(check, first.experiment.target, verdict), Path.cwd())
        if verdict.outcome == "error":
            raise InputError(text)
        lines += ["", f"`{check}` fails: {text}"]
    else:
        worst = first.too_large[0]
        lines.append(
            f"The checks pass, but {usual_name(worst.op)} at {worst.site} reaches "
            f"{number(max(worst.largest.values()))}. Compute it in float32, or lower --margin."
        )
    return 1, lines
