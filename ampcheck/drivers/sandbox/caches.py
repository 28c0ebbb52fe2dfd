"""The folders in which libraries keep downloads and compiled kernels.

A script may add files there, so that downloads and kernels outlast a run. They are written in
place, because compilers and native readers such as SentencePiece cannot be redirected.
"""

import getpass
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


class Cache(NamedTuple):
    """Where one library keeps its cache."""

    variable: str
    """The environment variable that names the folder."""
    default: str
    """The folder otherwise. The names in braces are those of `_usual_places`."""
    needs: str
    """The package or the device file that shows the library to be present."""


_DOWNLOADS = (
    Cache("HF_HUB_CACHE", "{huggingface}/hub", "huggingface_hub"),
    Cache("HF_ASSETS_CACHE", "{huggingface}/assets", "huggingface_hub"),
    Cache("HF_MODULES_CACHE", "{huggingface}/modules", "transformers"),
    Cache("HF_DATASETS_CACHE", "{huggingface}/datasets", "datasets"),
    Cache("", "{torch}/hub", "torch"),
)
_DATABASES = (
    Cache("CUDA_CACHE_PATH", "~/.nv/ComputeCache", "/dev/nvidiactl"),
    Cache("MIOPEN_CUSTOM_CACHE_DIR", "~/.cache/miopen", "/dev/kfd"),
    Cache("MIOPEN_USER_DB_PATH", "~/.config/miopen", "/dev/kfd"),
)
"""These libraries add a kernel by changing a file that exists."""
_KERNELS = (
    Cache("TORCHINDUCTOR_CACHE_DIR", "{temporary}/torchinductor_{user}", "torch"),
    Cache("TORCH_EXTENSIONS_DIR", "{cache}/torch_extensions", "torch"),
    Cache("PYTORCH_KERNEL_CACHE_PATH", "{cache}/torch/kernels", "/dev/nvidiactl"),
    Cache("TRITON_CACHE_DIR", "{triton}/.triton/cache", "triton"),
    Cache("CUPY_CACHE_DIR", "~/.cupy/kernel_cache", "cupy"),
    Cache("NUMBA_CACHE_DIR", "{cache}/numba", "numba"),
    *_DATABASES,
)
COMPILER_VARIABLES = frozenset({"TRITON_HOME", *(cache.variable for cache in _KERNELS)})


def cache_folders(environment: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the caches that exist, after making those of the libraries that are present.

    A folder that holds the working directory is the user's project, whatever a variable says.
    """
    found = []
    for cache in *_DOWNLOADS, *_KERNELS:
        folder = _folder_of(cache, environment)
        is_present = os.path.exists(cache.needs) if "/" in cache.needs else find_spec(cache.needs)
        if is_present or environment.get(cache.variable):
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
        if folder.is_dir() and not Path.cwd().resolve().is_relative_to(folder):
            found.append(str(folder))
    return tuple(found)


def cache_variables(environment: Mapping[str, str], spare: Path, uses_gpu: bool) -> dict[str, str]:
    """Returns the variables that keep the libraries within their caches.

    Inductor's default would move with TMPDIR, and Numba's is beside the source. A database that
    exists may not be changed, so its library gets a copy in `spare`.
    """
    variables = {}
    for cache in _KERNELS:
        folder = _folder_of(cache, environment)
        if cache.variable in ("TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR") and folder.is_dir():
            variables[cache.variable] = str(folder)
        elif uses_gpu and cache in _DATABASES and any(folder.glob("*")):
            variables[cache.variable] = str(spare / cache.variable)
            with suppress(OSError):  # A kernel that is missing is compiled again.
                shutil.copytree(folder, spare / cache.variable)
    return variables


def _folder_of(cache: Cache, environment: Mapping[str, str]) -> Path:
    named = environment.get(cache.variable) or cache.default.format(**_usual_places(environment))
    return Path(os.path.realpath(os.path.expanduser(named)))


def _usual_places(environment: Mapping[str, str]) -> dict[str, str]:
    cache = environment.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = f"uid_{os.getuid()}"
    return {
        "cache": cache,
        "huggingface": environment.get("HF_HOME") or f"{cache}/huggingface",
        "torch": environment.get("TORCH_HOME") or f"{cache}/torch",
        "triton": environment.get("TRITON_HOME") or "~",
        "temporary": tempfile.gettempdir(),
        "user": re.sub(r'[\\/:*?"<>|]', "_", user),
    }
