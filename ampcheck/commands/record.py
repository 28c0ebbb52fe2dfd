"""`ampcheck record`: runs a training script for real, with the recorder on."""

import argparse
import os
import runpy
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ampcheck.cases.locate import locate_script
from ampcheck.cases.source import ScriptSource
from ampcheck.errors import InputError


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "record",
        help="run a training script for real, and explain its first NaN",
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
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    words = options.script if options.module is None else ["-m", *options.module, *options.script]
    source = locate_script(shlex.join(words[1:] if words[:1] == ["--"] else words), Path.cwd())
    if source.command:
        raise InputError(
            "Put the launcher and any variables before ampcheck, as in "
            '"torchrun --nproc-per-node 8 -m ampcheck record train.py".'
        )
    root, folder = Path.cwd(), Path(options.out).absolute()  # The script may change its directory.

    def start() -> None:
        from ampcheck.recorder.project import Project
        from ampcheck.recorder.recorder import start_recorder

        start_recorder(folder, options.on_incident, Project.of(source, root))

    # A job that is preempted must end as it does under plain Python.
    if callable(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if "torch" in sys.modules:
        start()
    else:
        sys.meta_path.insert(0, _AfterImport("torch", start))
    _record_relaunches(source, ["--out", str(folder), "--on-incident", options.on_incident])
    _run_as_main(source)
    return 0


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


def _run_as_main(source: ScriptSource) -> None:
    """The script's exit status and its exceptions pass through."""
    sys.argv = [str(source.path), *source.arguments]
    if source.module:
        sys.path[0] = os.getcwd()
        runpy.run_module(source.module, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(source.path.resolve().parent)
        runpy.run_path(str(source.path), run_name="__main__")


class _AfterImport:
    """Calls a function when the script has imported a package.

    A script may set variables such as OMP_NUM_THREADS before it imports torch. Importing torch
    sooner would change its results.
    """

    def __init__(self, name: str, function: Callable[[], None]) -> None:
        self._name, self._function = name, function
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        load = spec.loader.exec_module

        def load_and_call(module: Any) -> None:
            del spec.loader.exec_module
            sys.meta_path.remove(self)
            load(module)
            self._function()

        spec.loader.exec_module = load_and_call
        return spec
