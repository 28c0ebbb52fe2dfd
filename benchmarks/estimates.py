"""What an estimate costs, as ratios within one run. Needs transformers.

    python benchmarks/estimates.py

Estimates BERT-base at batch 64 x 512 and 640 x 512 with the checks `memory`, `speed` and
`tensor_cores`, on every GPU profile in fp16 and bf16, against one real FP32 step on the CPU at
batch 2 x 512. Each runs in a process of its own, and imports are not timed. Exits 1 past a target.
"""

import json
import resource
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import torch
from transformers import BertConfig, BertForMaskedLM

MOST_STEPS = 4.0
MOST_GB = 3.0
MOST_GROWTH = 1.15
"""Ten times the batch may cost no more, give or take the timer's noise."""
REPEATS = 2


def make_model():
    return BertForMaskedLM(BertConfig())


def make_data():
    tokens = torch.randint(30522, (2, 512))
    return [{"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}]


def real_step() -> float:
    model, [batch] = make_model(), make_data()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in "warm-up", "timed":
        start = perf_counter()
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return perf_counter() - start


def estimate(batch_size: int) -> float:
    from ampcheck.api.examination import Examination
    from ampcheck.cases.settings import make_settings
    from ampcheck.cases.source import ModuleSource
    from ampcheck.hardware.catalog import all_profiles
    from ampcheck.hardware.modes import MODES
    from ampcheck.hardware.target import Target

    start = perf_counter()
    source = ModuleSource(path=Path(__file__).absolute())
    examination = Examination(source, make_settings(batch_size=batch_size), lambda text: None)
    verdicts = [
        examination.verdict(check, Target(profile=profile, mode=MODES[mode]))
        for profile in all_profiles()
        if not profile.is_cpu
        for mode in ("fp16", "bf16")
        for check in ("memory", "speed", "tensor_cores")
    ]
    seconds = perf_counter() - start
    assert all(v.metrics or "needs compute capability" in v.reason for v in verdicts), verdicts
    return seconds


def in_own_process(job: str) -> tuple[float, float]:
    output = subprocess.check_output([sys.executable, __file__, job], text=True)
    seconds, gigabytes = json.loads(output.splitlines()[-1])
    return seconds, gigabytes


def peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> int:
    jobs = ("step", "64", "640")
    rounds = [[in_own_process(job) for job in jobs] for _ in range(REPEATS)]
    (step, _), (usual, usual_gb), (large, large_gb) = map(min, zip(*rounds, strict=True))
    print(f"one real step at 2 x 512: {step:.1f} s on {torch.get_num_threads()} thread(s)")
    figures = [
        (f"estimates at 64 x 512, {usual:.1f} s, in real steps", usual / step, MOST_STEPS),
        ("their peak memory in GB", usual_gb, MOST_GB),
        ("time at ten times the batch, as a ratio", large / usual, MOST_GROWTH),
        ("memory at ten times the batch, as a ratio", large_gb / usual_gb, MOST_GROWTH),
    ]
    for name, value, target in figures:
        print(f"{name}: {value:.2f} (at most {target:g})")
    return any(value > target for _, value, target in figures)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    elapsed = real_step() if sys.argv[1] == "step" else estimate(int(sys.argv[1]))
    print(json.dumps([elapsed, peak_gb()]))
