"""Runs Python with torch's CUDA build on a stub driver, on a machine with no GPU.

    STUB_GPUS=4 python tests/stub_driver/run.py -m pytest --ampcheck examples/digits.py

The stub's memory is the host's (`driver.c`), and its kernels are the CPU's (`kernels.py`). All
else is torch's own, so ampcheck detects a card and takes its path for real GPUs.
It needs Linux on x86-64, and gcc. A kernel that the CPU lacks is added in `kernels.py`.

    STUB_GPUS        How many cards, up to 4. Default: 1.
    STUB_FREE_MIB    Each card's free memory, such as "79000 80000".
    STUB_CAPABILITY  75 for a T4, 80 for an A100, or another for an unknown card. Default: 90.
    STUB_PASCAL      The index of one card of capability 6.1.

torch's dispatch, autocast, autograd threads, generators, caching allocator and choice of attention
backend are real. Missing are CUDA's rounding and timing, its libraries' workspaces, NCCL, the
profiler, Triton kernels, cuDNN's RNNs, sparse tensors, and dropout inside fused attention.
"""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent


def cuda_headers() -> Path:
    """The folder of `driver_types.h`, which comes with the libraries of torch's CUDA build."""
    spec = find_spec("nvidia")
    for folder in spec.submodule_search_locations if spec else ():
        for header in Path(folder).glob("cu13/include/driver_types.h"):
            return header.parent
    sys.exit("The stub driver needs torch's build for CUDA 13. `nox -s stub` installs it.")


def build(folder: Path) -> Path:
    library = folder / "libcuda.so.1"
    headers = [f"-I{HERE / 'include'}", f"-I{cuda_headers()}"]
    subprocess.run(
        ["gcc", "-shared", "-fPIC", *headers, HERE / "driver.c", "-o", library], check=True
    )
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    return library


def main() -> int:
    with TemporaryDirectory(prefix="stub-driver-") as folder:
        first = {
            "LD_PRELOAD": build(Path(folder)),
            "LD_LIBRARY_PATH": folder,
            "PATH": HERE / "bin",
            "PYTHONPATH": HERE / "site",
        }
        environment = os.environ | {"STUB_GPUS": os.environ.get("STUB_GPUS", "1")}
        for name, entry in first.items():
            environment[name] = os.pathsep.join(filter(None, [str(entry), os.environ.get(name)]))
        with subprocess.Popen([sys.executable, *sys.argv[1:]], env=environment) as python:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the child to handle.
            return python.wait()


if __name__ == "__main__":
    sys.exit(main())
