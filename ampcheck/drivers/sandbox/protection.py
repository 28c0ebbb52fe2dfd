"""Keeps a trial run from changing the user's files or reporting to their trackers."""

import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ampcheck.drivers.sandbox.kernel import landlock_version, refuse_writes_outside
from ampcheck.integrations.trackers import trackers_off

SCRATCH_PARENT = "/tmp" if sys.platform == "darwin" else None
"""A script's TMPDIR lies inside its scratch folder. Below macOS's own, the path of torch's
shared-memory socket would pass the 104 bytes that a socket's path may have."""
_DOWNLOAD_VARIABLES = "XDG_CACHE_HOME HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE TORCH_HOME"
_COMPILER_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "NUMBA_CACHE_DIR",
)
"""These cannot be redirected: a compiler is a subprocess, and the system loads its output."""
_CACHES = ("~/.cache", "~/Library/Caches", "~/.nv", "~/.triton", "~/.cupy")
_CACHE_OF_PACKAGE = {"torch": "~/.cache", "triton": "~/.triton", "cupy": "~/.cupy"}


def protect(scratch: Path, writable: Iterable[Path], is_shared: bool = False) -> None:
    """For the rest of this process's life, changes to files land in `scratch / "files"`.

    `is_shared` says that other processes, such as the other ranks, change files there too.
    """
    from ampcheck.drivers.sandbox.redirection import real_files, redirect_writes
    from ampcheck.hooks import private  # These import torch.

    temporary, writable = scratch / "tmp", list(writable)
    with real_files():
        private.inductor_cache()  # Sets its variable, while the temporary folder is the usual one.
        _make_folders([temporary, *writable])
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)
    os.environ.update(trackers_off(temporary))
    folders = [scratch, *writable, *caches()]
    redirect_writes(scratch / "files", folders, is_shared)
    _keep_compilers_in(folders, temporary)
    if landlock_version():  # Native code and subprocesses bypass the redirection.
        with real_files():
            refuse_writes_outside(filter(os.path.isdir, folders))


def gaps() -> str | None:
    """Returns a warning if this machine cannot fully protect the user's files."""
    if landlock_version():
        return None
    return (
        "This system has no Landlock, so only what Python and torch write is redirected. The "
        "script's subprocesses, and native code such as h5py or OpenCV, can change your files."
    )


def caches() -> list[Path]:
    """Returns the caches, which stay writable because downloads must outlast a run.

    A cache that holds the working directory is protected all the same.
    """
    folders = (Path(os.path.expanduser(name)).resolve() for name in (*_CACHES, *_named_caches()))
    return [folder for folder in folders if not Path.cwd().is_relative_to(folder)]


def _named_caches() -> list[str]:
    variables = [*_DOWNLOAD_VARIABLES.split(), *_COMPILER_VARIABLES]
    return list(filter(None, map(os.environ.get, variables)))


def _make_folders(writable: Iterable[Path]) -> None:
    """Creates the writable folders, since Landlock takes only folders that exist."""
    usual = (folder for package, folder in _CACHE_OF_PACKAGE.items() if find_spec(package))
    for folder in (*map(str, writable), *usual, *_named_caches()):
        with suppress(OSError):
            os.makedirs(os.path.expanduser(folder), exist_ok=True)


def _keep_compilers_in(writable: list[Path], spare: Path) -> None:
    """Moves a compiler's cache to `spare` whenever it is set to a protected folder."""
    from ampcheck.hooks.patching import Patches

    def set_variable(original: Any, variables: Any, name: str, value: str) -> None:
        if name in _COMPILER_VARIABLES and value:
            folder = Path(value).expanduser().resolve()
            if not any(folder.is_relative_to(each.resolve()) for each in writable):
                os.makedirs(value := str(spare / name), exist_ok=True)
        original(variables, name, value)

    Patches().wrap(type(os.environ), "__setitem__", set_variable)
    for name in os.environ.keys() & _COMPILER_VARIABLES:
        os.environ[name] = os.environ[name]
