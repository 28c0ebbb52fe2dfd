"""Compares every check of a fine-tuning script with one plain run of it, in wall time.

    python benchmarks/start_up.py

Most of the plain run is start-up: imports, loading MiniLM and tokenising 40,000 texts. The model is
downloaded on first use. The exit status is 1 if the checks take over 3.5 times as long.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from huggingface_hub import snapshot_download

MOST_RATIO = 3.5
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SCRIPT = f"""
import random

import torch
import transformers as hf

words = "the film was good bad long dull moving plot actor scene music story ending very".split()
random.seed(0)
texts = [" ".join(random.choices(words, k=60)) for _ in range(40_000)]
tokens = hf.AutoTokenizer.from_pretrained({MODEL!r})(texts, truncation=True, max_length=32)
labels = [int(text.count("good") > text.count("bad")) for text in texts]
rows = [dict(input_ids=ids, labels=label) for ids, label in zip(tokens["input_ids"], labels)]
options = dict(max_steps=30, fp16=torch.cuda.is_available(), save_strategy="no", report_to=[])
model = hf.AutoModelForSequenceClassification.from_pretrained({MODEL!r})
hf.Trainer(model, hf.TrainingArguments("out", **options), train_dataset=rows).train()
"""
CHECKS = "-m pytest --ampcheck-script train.py --ampcheck-profile t4 --ampcheck-mode fp16"
VARIABLES = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}


def seconds(folder: str, arguments: str) -> float:
    command, start = [sys.executable, *arguments.split()], perf_counter()
    subprocess.run(command, cwd=folder, env=os.environ | VARIABLES, capture_output=True, check=True)
    return perf_counter() - start


def main() -> int:
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        plain, checked = seconds(folder, "train.py"), seconds(folder, CHECKS)
    print(f"{checked:.1f} s against {plain:.1f} s: {checked / plain:.1f} times (measured)")
    return checked / plain > MOST_RATIO


if __name__ == "__main__":
    sys.exit(main())
