"""How time and memory grow with steps, cases and data, as ratios within one run.

    python benchmarks/growth.py

Each figure is a pytest process of its own that runs the numeric checks in fp16 on a simulated T4.
Time is processor time, less that of a run of one step. Exits 1 past a target.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

MODULE = """
import torch
from torch import nn

from ampcheck import Case


def make_model():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))


def make_data():
    while True:  # 5 MB a batch, so that the usual 30 already pass what is held in memory.
        yield torch.randn(5000, 256)


def compute_loss(model, x):
    return nn.functional.mse_loss(model(x[:64]), x[:64])


CASES = [
    Case(name=f"case{{n}}", make_model=make_model, make_data=make_data, compute_loss=compute_loss)
    for n in range({cases})
]
"""


def cost(steps: int, cases: int) -> tuple[float, int]:
    """Seconds, and the peak of resident memory."""
    with TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(MODULE.format(cases=cases))
        command = [sys.executable, "-m", "pytest", "--ampcheck=model.py", "--ampcheck-profile=t4"]
        command += [f"--ampcheck-steps={steps}", "-k", "runs or parity or gradients or scaler"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def main() -> bool:
    (fixed, _), (_, usual_peak) = cost(1, 1), cost(30, 1)
    (half, _), (whole, long_peak), (_, many_peak) = cost(150, 1), cost(300, 1), cost(30, 10)
    ratios = {
        "time of 300 steps / 150 steps": ((whole - fixed) / (half - fixed), 2.4),
        "memory with 300 steps / 30 steps": (long_peak / usual_peak, 1.15),
        "memory with 10 cases / 1 case": (many_peak / usual_peak, 1.15),
    }
    for name, (ratio, target) in ratios.items():
        print(f"{name:35} {ratio:5.2f} (at most {target})")
    return any(ratio > target for ratio, target in ratios.values())


if __name__ == "__main__":
    sys.exit(main())
