"""A virtual GPU that Python child processes inherit, as they would find a real one.

The parent names the GPU in an environment variable, and puts `startup/sitecustomize.py` on
PYTHONPATH. That reaches every descendant, whether `subprocess`, `multiprocessing` or `torchrun`
starts it. A forked child needs neither, since it is a copy of its parent.
"""

import atexit
import inspect
import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ampcheck.hardware.visibility import VISIBLE
from ampcheck.hooks.patching import Patches
from ampcheck.virtual.gpu import virtual_gpu

VARIABLE = "AMPCHECK_INHERITED_GPU"
_STARTUP = str(Path(__file__).with_name("startup"))
_POPEN = inspect.signature(subprocess.Popen.__init__)
_inherited = ExitStack()


@contextmanager
def virtual_gpu_with_children(profile: str, count: int) -> Iterator[None]:
    """Like `virtual_gpu`, for this process and all the Python processes that it starts.

    `profile` is a built-in profile's name, or the absolute path of a profile's file.
    """
    close_inherited_gpu()
    with Patches() as patches:
        patches.enter_context(virtual_gpu(profile, count))
        added = _additions(os.environ, json.dumps([profile, count]))
        patches.enter_context(patch.dict(os.environ, added))
        # It chooses among the machine's real GPUs, and CI often sets it to hide them all.
        os.environ.pop(VISIBLE, None)
        patches.wrap(subprocess.Popen, "__init__", partial(_start, added[VARIABLE]))
        yield


def _additions(environment: Mapping[str, str], gpu: str) -> dict[str, str]:
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    others = [folder for folder in folders if folder not in ("", _STARTUP)]
    return {VARIABLE: gpu, "PYTHONPATH": os.pathsep.join([_STARTUP, *others])}


def _start(gpu: str, original: Any, *args: Any, **kwargs: Any) -> None:
    """Tests often give a child an environment of their own. A real GPU would still be there."""
    call = _POPEN.bind(*args, **kwargs)
    given = call.arguments.get("env")
    chosen = os.environ if given is None else given
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in chosen.items()}
    call.arguments["env"] = environment | _additions(environment, gpu)
    original(*call.args, **call.kwargs)


def open_inherited_gpu() -> None:
    """Opens the parent's virtual GPU for the rest of this process's life."""
    if VARIABLE not in os.environ:
        return
    profile, count = json.loads(os.environ[VARIABLE])
    if VISIBLE in os.environ:
        count = len(set(os.environ[VISIBLE].split(",")) & set(map(str, range(count))))
    if count:
        _inherited.enter_context(virtual_gpu(profile, count))
        # torch's modes must be left before the interpreter shuts down.
        atexit.register(close_inherited_gpu)


def close_inherited_gpu() -> None:
    _inherited.close()
