"""What `outputs` and `ampcheck run` cost on BERT-base, as ratios within one run.

    python benchmarks/inference.py

Times are processor time on one thread, with the model's loading. Each figure comes from a process
of its own, whose imports are not timed. `ampcheck run` starts a worker, which is timed whole.
Exits 1 past a target.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

MODULE = """
import torch
import transformers as hf

def make_model():
    return hf.BertForSequenceClassification.from_pretrained("google-bert/bert-base-uncased")

def make_data():
    return list(torch.randint(2000, 6000, (16, 4, 64)))

def compute_outputs(model, batch):
    return model(batch).logits
"""
SCRIPT = """
import torch
from bert import make_data, make_model

device = "cuda" if torch.cuda.is_available() else "cpu"
model = make_model().train().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
scaler = torch.amp.GradScaler(device, init_scale=256.0, enabled=device == "cuda")
for words in make_data():
    words = words.to(device)
    optimizer.zero_grad()
    with torch.autocast(device, enabled=device == "cuda"):
        loss = model(words, labels=words[:, 1] % 2).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
TIMED = """
import atexit, os, bert, torch, torch._dynamo, ampcheck.api.call, ampcheck.cli
bert.hf.BertForSequenceClassification
with_children = lambda: sum(os.times()[:4])
start = with_children()
atexit.register(lambda: print(with_children() - start))
"""
ONE_PASS = """
model = bert.make_model()
with torch.no_grad():
    for batch in bert.make_data():
        bert.compute_outputs(model, batch)
"""
OUTPUTS = """
report = ampcheck.check("bert.py", profiles="t4", modes="fp16", checks=["outputs"])
assert [result.outcome for result in report.results] == ["passed"]
"""
RUN = "assert ampcheck.cli.main(['run', 'train.py']) == 0"
RATIOS = {
    "outputs / one FP32 pass": (OUTPUTS, ONE_PASS, 5.0),
    "ampcheck run / plain FP32 run": (RUN, "import train", 1.6),
}


def seconds(code: str, folder: str) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", TIMED + code]
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
    return float(done.stdout.split()[-1])


def main() -> bool:
    missed = False
    with TemporaryDirectory() as folder:
        Path(folder, "bert.py").write_text(MODULE)
        Path(folder, "train.py").write_text(SCRIPT)
        for name, (checked, plain, target) in RATIOS.items():
            ratio = seconds(checked, folder) / seconds(plain, folder)
            print(f"{name:32} {ratio:5.2f} (at most {target})", flush=True)
            missed |= ratio > target
    return missed


if __name__ == "__main__":
    sys.exit(main())
