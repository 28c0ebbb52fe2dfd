"""`ampcheck record`: runs a training script for real, with the recorder on."""

import argparse
import builtins
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any

from wrapt import register_post_import_hook

from ampcheck.cases.locate import locate_script
from ampcheck.cases.source import ScriptSource
from ampcheck.errors import InputError

_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "record",
        help="run a training script for real, and explain its NaNs and loss spikes",
        usage="ampcheck record [options] (train.py | -m package.module) [the script's arguments]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--out", default="ampcheck-record", metavar="FOLDER", help="default: ampcheck-record"
    )
    parser.add_argument(
        "--on-incident",
        choices=("continue", "raise"),
        default="continue",
        help="whether the job goes on after an incident (default: continue)",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="as python -m")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the file and its arguments")
    parser.set_defaults(run=run, becomes_the_script=True)


def run(options: argparse.Namespace) -> int:
    words = options.script if options.module is None else ["-m", *options.module, *options.script]
    source = locate_script(shlex.join(words[1:] if words[:1] == ["--"] else words), Path.cwd())
    if source.command:
        raise InputError(
            "Put the launcher and any variables before ampcheck, as in "
            '"torchrun --nproc-per-node 8 -m ampcheck record train.py".'
        )
    typed = next(word for word in words if word != "--")
    # A replay takes the place of rank 0.
    rank_0 = tuple(f"{word.partition('=')[0]}=0" for word in options.from_launcher)
    recorded = replace(source, arguments=(*rank_0, *source.arguments))
    source = replace(source, arguments=(*options.from_launcher, *source.arguments))
    root, folder = Path.cwd(), Path(options.out).absolute()  # The script may change its directory.

    def start(torch: ModuleType) -> None:
        from ampcheck.recorder.project import Project
        from ampcheck.recorder.recorder import start_recorder

        start_recorder(folder, options.on_incident, Project.of(recorded, root))

    # A script may set variables such as OMP_NUM_THREADS before it imports torch. Importing torch
    # sooner would change its results.
    register_post_import_hook(start, "torch")
    _record_relaunches(source, ["--out", str(folder), "--on-incident", options.on_incident])
    return _run_as_main(source, typed)


def _record_relaunches(source: ScriptSource, options: list[str]) -> None:
    """Lightning starts its other ranks as `python train.py ...`. They are recorded too."""
    script = ["-m", source.module] if source.module else [str(source.path)]
    again, original = [sys.executable, *script], subprocess.Popen.__init__

    @wraps(original)
    def start(process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        if isinstance(args, list) and args[: len(again)] == again:
            args = [sys.executable, "-m", "ampcheck", "record", *options, *args[1:]]
        original(process, args, *more, **kwargs)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]


def _run_as_main(source: ScriptSource, typed: str) -> int:
    """Runs the script as Python would. `typed` is its path as it stood on the command line.

    runpy would take the script's module away again, while its threads and exit handlers need it.
    """
    main = ModuleType("__main__")
    vars(main).update(__file__=str(source.path), __cached__=None, __builtins__=builtins)
    sys.argv = [str(source.path) if source.module else typed, *source.arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if source.module else str(source.path.resolve().parent)
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    try:
        exec(_code_of(source, main), vars(main))
    except Exception as error:
        _show_as_the_jobs(sys.excepthook, error)
        return 1
    except KeyboardInterrupt:
        # Python must get this one, to end the process by the signal.
        hook = sys.excepthook
        sys.excepthook = lambda kind, error, frames: _show_as_the_jobs(hook, error)
        raise
    return 0


def _show_as_the_jobs(hook: Callable[..., Any], error: BaseException) -> None:
    """Shows the error from the script's first frame on, and without ampcheck's frames."""
    frames, main = error.__traceback__, vars(sys.modules["__main__"])
    while frames is not None and frames.tb_frame.f_globals is not main:
        frames = frames.tb_next
    waiting, seen = [error.with_traceback(frames)], set()
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            each.with_traceback(_without_our_frames(each.__traceback__))
            waiting += [other for other in (each.__cause__, each.__context__) if other is not None]
    hook(type(error), error, error.__traceback__)


def _without_our_frames(frames: TracebackType | None) -> TracebackType | None:
    kept = []
    while frames is not None:
        if not frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
            kept.append(frames)
        frames = frames.tb_next
    for each in reversed(kept):
        frames = TracebackType(frames, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return frames


def _code_of(source: ScriptSource, main: ModuleType) -> CodeType:
    if source.module is None:
        main.__loader__ = SourceFileLoader("__main__", str(source.path))
        return compile(source.path.read_bytes(), str(source.path), "exec", dont_inherit=True)
    spec: Any = find_spec(source.module)
    if spec.submodule_search_locations is not None:
        spec = find_spec(f"{source.module}.__main__")
    vars(main).update(__spec__=spec, __loader__=spec.loader, __package__=spec.parent)
    code: CodeType = spec.loader.get_code(spec.name)
    return code


_replaced: list[ModuleType] = []
"""Keeps ampcheck's own `__main__` alive, whose code is still running."""
