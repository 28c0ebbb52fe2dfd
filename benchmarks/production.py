"""Measures what `full_size` and `long_run` cost, as ratios within one run.

    python benchmarks/production.py [full_size] [skipping] [fine_tune]

The last downloads MiniLM on first use. The exit status is 1 if a ratio is above its limit.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from time import process_time

import torch
from torch import nn

import ampcheck
from ampcheck.api.examination import Examination
from ampcheck.cases.settings import make_settings
from ampcheck.cases.source import LiveSource
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.target import Target
from ampcheck.run.plan import Plan, SurveyRequest

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FINE_TUNE = f"""
import random

import torch
import transformers as hf

words = "the film was good bad long dull moving plot actor scene music story ending very".split()
random.seed(0)
texts = [" ".join(random.choices(words, k=60)) for _ in range(4000)]
tokens = hf.AutoTokenizer.from_pretrained({MODEL!r})(texts, truncation=True, max_length=64)
labels = [int(text.count("good") > text.count("bad")) for text in texts]
rows = [dict(input_ids=ids, labels=label) for ids, label in zip(tokens["input_ids"], labels)]
options = dict(max_steps=50_000, warmup_steps=1000, save_steps=5000, fp16=True, report_to=[])
model = hf.AutoModelForSequenceClassification.from_pretrained({MODEL!r})
hf.Trainer(model, hf.TrainingArguments("out", **options), train_dataset=rows).train()
"""
TIMING = """
import json

def pytest_runtest_logreport(report):
    with open("times.txt", "a") as file:
        print(json.dumps([report.nodeid, report.duration, report.outcome]), file=file)
"""
WIDTH, SHAPE, SKIPPED = 512, (16, 512), 5000


def make_model() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
    layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(1000, WIDTH), layers, nn.Linear(WIDTH, 1000))


def compute_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1).flatten())


def train_step(model: nn.Module, tokens: torch.Tensor, optimizer, scaler) -> torch.Tensor:
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = compute_loss(model, tokens)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss


def examination(**settings) -> closing[Examination]:
    case = ampcheck.Case(
        name="encoder",
        make_model=make_model,
        make_data=lambda: list(torch.randint(1000, (8, 2, 32))),
        train_step=train_step,
    )
    source = LiveSource(case=case, path=Path("case"))
    return closing(Examination(source, make_settings(steps=3, **settings), lambda text: None))


TARGET = Target(profile=find_profile("a100"), mode=MODES["fp16"])


def full_size() -> bool:
    model = make_model()
    optimizer, start = torch.optim.AdamW(model.parameters()), process_time()
    compute_loss(model, torch.randint(1000, SHAPE)).backward()
    optimizer.step()
    plain = process_time() - start
    with examination(batch_shape=SHAPE) as checks:
        checks.verdict("runs", TARGET)
        start = process_time()
        verdict = checks.verdict("full_size", TARGET)
        ratio = (process_time() - start) / plain
    assert verdict.outcome == "passed" and not verdict.findings, verdict
    print(f"full_size: {ratio:.1f} plain FP32 steps of {plain:.1f} s (measured)")
    return ratio > 4


def skipping() -> bool:
    """The difference of two lengths leaves out the set-up. It includes the step's own Python."""
    seconds = []
    for steps in 10, 10, 10 + SKIPPED:
        with examination(total_steps=steps) as checks:
            plan = Plan(mode=TARGET.mode, steps=3, survey=SurveyRequest(budget=600))
            start = process_time()
            assert checks.experiment(TARGET).run(plan, "survey").survey.steps == steps
            seconds.append(process_time() - start)
    milliseconds = 1000 * (seconds[2] - seconds[1]) / SKIPPED
    print(f"skipping: {milliseconds:.2f} ms a step (measured)")
    return milliseconds > 1


def fine_tune() -> bool:
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(FINE_TUNE)
        Path(folder, "conftest.py").write_text(TIMING)
        checks = "--ampcheck-script train.py --ampcheck-profile t4 --ampcheck-mode fp16 -q"
        variables = os.environ | {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "pytest", *checks.split()]
        subprocess.run(command, cwd=folder, env=variables, check=True)
        times = list(map(json.loads, Path(folder, "times.txt").read_text().splitlines()))
    late = sum(seconds for name, seconds, _ in times if "long_run" in name)
    others = sum(seconds for _, seconds, _ in times) - late
    print(f"fine_tune: long_run adds {late / others:.2f} to the others' {others:.0f} s (measured)")
    return late > others / 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    parts = {each.__name__: each for each in (full_size, skipping, fine_tune)}
    sys.exit(any([parts[name]() for name in sys.argv[1:] or parts]))  # noqa: C419  (All must run.)
